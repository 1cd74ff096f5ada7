"""Small versions of other people's models, from transformers, timm, torchvision and `torch.nn`, with random weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

VOCABULARY = 128


@dataclass
class Task:
    model: nn.Module
    loss: Callable[[Any], Tensor]
    inputs: tuple[Tensor, ...] = ()
    keywords: dict[str, Tensor] = field(default_factory=dict)

    def to(self, device: str, dtype: torch.dtype = torch.float32) -> "Task":
        def moved(value: Tensor) -> Tensor:
            return value.to(device, dtype) if value.is_floating_point() else value.to(device)

        keywords = {name: moved(value) for name, value in self.keywords.items()}
        return Task(self.model.to(device, dtype), self.loss, tuple(map(moved, self.inputs)), keywords)


def _text(kind: str, config: str, length: int = 24, padded: bool = True, **settings: Any) -> Task:
    """It takes keyword inputs, with padding in one row, and gives a nested output."""
    import transformers

    transformers.logging.set_verbosity_error()
    model = getattr(transformers, kind)(getattr(transformers, config)(vocab_size=VOCABULARY, **settings))
    words, mask = torch.randint(4, VOCABULARY, (4, length)), torch.ones(4, length, dtype=torch.int64)
    mask[1, -5:] = 0
    keywords = {"input_ids": words, "labels": words} | ({"attention_mask": mask} if padded else {})
    return Task(model, lambda output: output.loss, keywords=keywords)


def _classified(logits: Tensor) -> Tensor:
    return cross_entropy(logits.float(), torch.arange(len(logits), device=logits.device))


def _timm(name: str, size: int, **settings: Any) -> Task:
    import timm

    return Task(timm.create_model(name, num_classes=10, **settings), _classified, (torch.randn(6, 3, size, size),))


def _torchvision(build: Callable[[Any], nn.Module], size: int) -> Task:
    from torchvision import models

    return Task(build(models), _classified, (torch.randn(6, 3, size, size),))


def _regression(model: nn.Module, *shape: int) -> Task:
    def loss(output: Any) -> Tensor:
        values = (output[0] if isinstance(output, tuple) else output).float()
        return (values - torch.arange(values.shape[-1], device=values.device).cos()).square().mean()

    return Task(model, loss, (torch.randn(*shape),))


def _torchvision_vit(models: Any) -> nn.Module:
    model = models.VisionTransformer(32, 8, 2, 4, 64, 128, dropout=0.1, attention_dropout=0.1, num_classes=10)
    nn.init.normal_(model.heads.head.weight, std=0.02)  # it starts at zero, and so would every other gradient
    return model


def _nfnet() -> Task:
    task = _timm("test_nfnet", 64)
    for name, gain in task.model.named_parameters():
        if name.endswith("gain"):  # some start at zero, and a fault in such a layer would be none
            nn.init.ones_(gain)
    return task


def _vocoder() -> Task:
    normed = nn.utils.parametrizations.weight_norm
    layers = [normed(nn.Conv1d(8, 32, 5)), nn.LeakyReLU(), normed(nn.ConvTranspose1d(32, 16, 4, 2)), nn.Tanh()]
    return _regression(nn.Sequential(*layers, nn.Conv1d(16, 4, 3)), 4, 8, 40)


_BLOCKS = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _BLOCKS | {"num_key_value_heads": 2}
MODELS: dict[str, Callable[[], Task]] = {
    "llama": partial(_text, "LlamaForCausalLM", "LlamaConfig", padded=False, **_GROUPED),
    "llama_eager": partial(_text, "LlamaForCausalLM", "LlamaConfig", attn_implementation="eager", **_GROUPED),
    "gemma2": partial(_text, "Gemma2ForCausalLM", "Gemma2Config", head_dim=16, sliding_window=8, **_GROUPED),
    "mixtral": partial(_text, "MixtralForCausalLM", "MixtralConfig", num_local_experts=4, **_GROUPED),
    "gpt2": partial(_text, "GPT2LMHeadModel", "GPT2Config", n_embd=64, n_layer=2, n_head=4),
    "gpt_neox": partial(_text, "GPTNeoXForCausalLM", "GPTNeoXConfig", **_BLOCKS),
    "bert": partial(_text, "BertForMaskedLM", "BertConfig", **_BLOCKS),
    "t5": partial(
        _text, "T5ForConditionalGeneration", "T5Config", d_model=64, d_kv=16, d_ff=128, num_layers=1, num_heads=4,
        decoder_start_token_id=0,
    ),
    "mamba": partial(_text, "MambaForCausalLM", "MambaConfig", 8, False, hidden_size=32, num_hidden_layers=2),
    "vit": partial(_timm, "vit_tiny_patch16_224", 32, img_size=32, patch_size=8, depth=2, drop_path_rate=0.1),
    "swin": partial(
        _timm, "swin_tiny_patch4_window7_224", 32, img_size=32, window_size=4, embed_dim=32, depths=(2, 1),
        num_heads=(2, 4),
    ),
    "resmlp": partial(_timm, "resmlp_12_224", 32, img_size=32),
    "convnext": partial(_timm, "convnext_atto", 32, depths=(1, 1, 1, 1), drop_path_rate=0.2, ls_init_value=0.5),
    "convnext_v2": partial(_timm, "convnextv2_atto", 32, depths=(1, 1, 1, 1)),
    "efficientnet": partial(_timm, "test_efficientnet", 64, drop_rate=0.2, drop_path_rate=0.1),
    "nfnet": _nfnet,
    "resnet": partial(
        _torchvision, lambda m: m.resnet.ResNet(m.resnet.BasicBlock, [1, 1, 1, 1], num_classes=10), 48
    ),
    "mobilenet_v3": partial(_torchvision, lambda m: m.mobilenet_v3_small(num_classes=10, width_mult=0.5), 64),
    "densenet": partial(_torchvision, lambda m: m.DenseNet(8, (2, 2), 16, drop_rate=0.1, num_classes=10), 32),
    "squeezenet": partial(_torchvision, lambda m: m.squeezenet1_1(num_classes=10), 48),
    "torchvision_vit": partial(_torchvision, _torchvision_vit, 32),
    "encoder": lambda: _regression(
        nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2), 4, 16, 64
    ),
    "lstm": lambda: _regression(nn.LSTM(16, 32, 2, dropout=0.2), 12, 4, 16),
    "vocoder": _vocoder,
}  # fmt: skip

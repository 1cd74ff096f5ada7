"""Other people's training scripts, and one-line edits to them. The scripts are not part of this project."""

from dataclasses import dataclass

# By the name of its folder: the repository on GitHub, and its commit.
REPOSITORIES = {
    "examples": ("pytorch/examples", "77f55b912142"),
    "nanoGPT": ("karpathy/nanoGPT", "3adf61e154c3"),
    "minGPT": ("karpathy/minGPT", "37baab71b9ab"),
    "makemore": ("karpathy/makemore", "988aa59e4d8f"),
    "pytorch-image-models": ("huggingface/pytorch-image-models", "aa4b5850c154"),
    "pytorch-lightning": ("Lightning-AI/pytorch-lightning", "7f0c3436cd3f"),
    "cleanrl": ("vwxyzjn/cleanrl", "fe8d8a03c41a"),
}

_TIMM = (
    "train.py --data-dir ../data/images --model test_resnet --num-classes 4 --img-size 32 -b 8 --epochs 2 --device cpu"
    " --warmup-epochs 0 --lr 0.05 --model-ema --model-ema-decay 0.9 --mixup 0.2 --clip-grad 1 --output {out}"
)
_FABRIC_FOLDER = "pytorch-lightning/examples/fabric/image_classifier"
SCRIPTS = {
    "mnist": "cd examples/mnist && python main.py --batch-size 32 --test-batch-size 32",
    "vae": "cd examples/vae && mkdir -p results && python main.py --batch-size 32",
    "dcgan": "cd examples/dcgan && python main.py --dataset fake --batchSize 8 --ngf 8 --ndf 8 --outf {out}",
    "words": "cd examples/word_language_model && python main.py --data ../../data/words --emsize 32 --nhid 32",
    "nanogpt": "cd nanoGPT && python train.py --dataset=own --device=cpu --n_layer=2 --n_head=2 --n_embd=32"
    " --block_size=16 --batch_size=4 --gradient_accumulation_steps=2 --dropout=0.1 --eval_iters=2 --eval_interval=2"
    " --warmup_iters=2 --grad_clip=0.5",
    "adder": "cd minGPT && PYTHONPATH=. python projects/adder/adder.py --data.ndigit=1 --trainer.batch_size=8",
    "makemore": "cd makemore && python makemore.py -i ../data/names.txt -o {out} --n-layer 2 --n-embd 32",
    "timm": f"cd pytorch-image-models && python {_TIMM}",
    "fabric": f"cd {_FABRIC_FOLDER} && python train_fabric.py --batch-size 32",
    "fabric_ddp": f"cd {_FABRIC_FOLDER} && fabric run --accelerator cpu --devices 2 train_fabric.py --batch-size 16",
    "lightning": "cd pytorch-lightning/examples/pytorch/bug_report && python bug_report_model.py",
    "dqn": "cd cleanrl && PYTHONPATH=. python cleanrl/dqn.py --learning-starts 4 --train-frequency 1 --batch-size 8"
    " --target-network-frequency 2 --tau 0.5",
    "ppo": "cd cleanrl && python cleanrl/ppo.py --num-envs 2 --num-steps 8 --num-minibatches 2 --update-epochs 1",
}

_CONTROL = "--env-id Pendulum-v1 --learning-starts 20 --batch-size 8 --buffer-size 1000"
# These are only audited.
MORE_SCRIPTS = {
    "regression": "cd examples/regression && python main.py",
    "reinforce": "cd examples/reinforcement_learning && python reinforce.py",
    "actor_critic": "cd examples/reinforcement_learning && python actor_critic.py",
    "mnist_rnn": "cd examples/mnist_rnn && python main.py --batch-size 16",
    "forward_forward": "cd examples/mnist_forward_forward && python main.py --epochs 3",
    "siamese": "cd examples/siamese_network && python main.py --batch-size 16",
    "hogwild": "cd examples/mnist_hogwild && python main.py --batch-size 16",
    "imagenet": "cd examples/imagenet && python main.py ../../data/images -b 8 -j 2",
    "words_transformer": f"{SCRIPTS['words']} --model Transformer",
    "words_tied": f"{SCRIPTS['words']} --model GRU --tied",
    **{f"makemore_{kind}": f"{SCRIPTS['makemore']} --type {kind}" for kind in ("mlp", "gru", "bow")},
    "timm_vit": f"{SCRIPTS['timm']} --model test_vit --grad-checkpointing --grad-accum-steps 2 --drop-path 0.1"
    " --opt adamw --lr 0.001 --amp --amp-dtype bfloat16 --aa rand-m9 --epochs 6 --warmup-epochs 1",
    "c51": "cd cleanrl && PYTHONPATH=. python cleanrl/c51.py --learning-starts 20 --batch-size 8",
    **{
        name: f"cd cleanrl && PYTHONPATH=. python cleanrl/{name}_continuous_action.py {_CONTROL}"
        for name in ("sac", "td3")
    },
    "kfold": "cd pytorch-lightning/examples/fabric/kfold_cv && python train_fabric.py --batch-size 16 --folds 2",
}


@dataclass(frozen=True)
class Edit:
    script: str
    name: str
    file: str
    old: str  # its first occurrence is replaced
    new: str
    # For a fault, patterns for what the verdict must name first, and for the hint that it must then give.
    place: str = ""
    hint: str = ""


_GPT, _TRAIN = "nanoGPT/model.py", "nanoGPT/train.py"
_MNIST, _VAE, _GAN = (f"examples/{name}/main.py" for name in ("mnist", "vae", "dcgan"))
_WORDS, _MIN, _MORE = "examples/word_language_model/main.py", "minGPT/mingpt/trainer.py", "makemore/makemore.py"
_TIMM_TRAIN, _DQN, _PPO = "pytorch-image-models/train.py", "cleanrl/cleanrl/dqn.py", "cleanrl/cleanrl/ppo.py"
_FABRIC = f"{_FABRIC_FOLDER}/train_fabric.py"
_BORING = "pytorch-lightning/examples/pytorch/bug_report/bug_report_model.py"

FAULTS = [
    Edit("nanogpt", "no causal mask", _GPT, "is_causal=True", "is_causal=False",
         "forward .*h.0.attn", "code between transformer.h.0.attn.c_attn and"),
    Edit("nanogpt", "no residual", _GPT, "x + self.mlp(", "self.mlp(",
         "forward output of transformer.h.0 ", "own code"),
    Edit("nanogpt", "ReLU for GELU", _GPT, "nn.GELU()", "nn.ReLU()", "forward output of .*h.0.mlp.gelu", "is ReLU"),
    Edit("nanogpt", "another epsilon", _GPT, "1e-5)", "1e-6)", "forward output of .*h.0.ln_1", "own code"),
    Edit("nanogpt", "weights untied", _GPT, "self.transformer.wte.weight = self.lm_head.weight", "pass",
         "initialisation", "how the model is built"),
    Edit("nanogpt", "targets not shifted", _TRAIN, "i+1:i+1+block_size", "i:i+block_size", "input targets", "data"),
    Edit("nanogpt", "accumulation not scaled", _TRAIN, "loss / gradient_accumulation_steps", "loss",
         "loss", "how the loss is computed"),
    Edit("nanogpt", "gradients not cleared", _TRAIN, "optimizer.zero_grad(set_to_none=True)", "pass",
         "gradient", "left from the last step"),
    Edit("nanogpt", "warm-up off by one", _TRAIN, "(it + 1) / (warmup_iters + 1)", "(it + 1) / warmup_iters",
         "update", "lr is 0.0003, and was 0.0002"),
    Edit("nanogpt", "no eval()", _TRAIN, "model.eval()", "pass", "evaluation", "mode of model is train"),
    Edit("nanogpt", "no train() after it", _TRAIN, "model.train()", "pass", "forward", "mode of model is eval"),
    Edit("nanogpt", "norms are decayed", _GPT, "'weight_decay': 0.0}", "'weight_decay': 0.1}",
         "update", "weight_decay is 0.1, and was 0"),
    Edit("mnist", "softmax over the batch", _MNIST, "log_softmax(x, dim=1)", "log_softmax(x, dim=0)",
         "forward output of model", "own code"),
    Edit("mnist", "another mean", _MNIST, "(0.1307,)", "(0.5,)", "input", "data"),
    Edit("mnist", "average pooling", _MNIST, "F.max_pool2d", "F.avg_pool2d", "forward .*dropout1", "between conv2 and"),
    Edit("mnist", "no decay", _MNIST, "scheduler.step()", "pass", "update", "lr is 1, and was 0.7"),
    Edit("mnist", "a summed loss", _MNIST, "nll_loss(output, target)", "nll_loss(output, target, reduction='sum')",
         "loss", "reduction of nll_loss is sum"),
    Edit("vae", "variance for deviation", _VAE, "0.5*logvar", "logvar", "forward .*fc3", "between fc22 and"),
    Edit("vae", "the sign of KL", _VAE, "BCE + KLD", "BCE - KLD", "loss", "how the loss is computed"),
    Edit("vae", "a detached mean", _VAE, "mu + eps", "mu.detach() + eps", "gradient of fc21", "backward pass"),
    Edit("dcgan", "the generator's labels", _GAN, "label.fill_(real_label)", "pass", "target", "targets"),
    Edit("dcgan", "D's gradients not cleared", _GAN, "netD.zero_grad()", "pass", "gradient", "left from the last step"),
    Edit("dcgan", "no tanh", _GAN, "nn.Tanh()", "nn.Sigmoid()", "forward output of Generator", "is Sigmoid"),
    Edit("words", "ascent", _WORDS, "alpha=-lr", "alpha=lr", "update", "changes the weights"),
    Edit("words", "the state is dropped", _WORDS, "hidden = repackage_hidden(hidden)\n            output",
         "hidden = model.init_hidden(args.batch_size)\n            output", "input hidden", "data"),
    Edit("adder", "clipping at a tenth", _MIN, "config.grad_norm_clip)", "0.1)", "clipping", "clips"),
    Edit("adder", "attention not scaled", "minGPT/mingpt/model.py", "(1.0 / math.sqrt(k.size(-1)))", "1.0",
         "forward .*h.0.attn", "between transformer.h.0.attn.c_attn and"),
    Edit("makemore", "another beta", _MORE, "betas=(0.9, 0.99)", "betas=(0.9, 0.999)", "update", "betas is"),
    Edit("makemore", "padding is learnt", _MORE, "y[len(ix)+1:] = -1", "pass", "input targets", "data"),
    Edit("timm", "the average stands still", _TIMM_TRAIN, "task.update_ema(step=num_updates)", "pass",
         "state of .*ema", "averages"),
    Edit("timm", "the average's decay", _TIMM_TRAIN, "decay=args.model_ema_decay", "decay=0.5",
         "state of .*ema", "averages"),
    Edit("fabric_ddp", "ranks share their samples", _FABRIC, "test_loader)\n\n    model",
         "test_loader, use_distributed_sampler=False)\n\n    model", "input", "data"),
    Edit("fabric", "no zero_grad", _FABRIC, "optimizer.zero_grad()", "pass", "gradient", "left from the last step"),
    Edit("lightning", "lr 1% higher", _BORING, "lr=0.1", "lr=0.101", "update", "lr is 0.101, and was 0.1"),
    Edit("dqn", "the target moves the other way", _DQN, "(1.0 - args.tau)", "(1.0 + args.tau)", "state", "averages"),
    Edit("dqn", "no discount", _DQN, "args.gamma * target_max", "target_max",
         "loss|target", "loss is computed|targets"),
    Edit("ppo", "the entropy's sign", _PPO, "- args.ent_coef", "+ args.ent_coef", "loss", "how the loss is computed"),
    Edit("ppo", "Adam's epsilon", _PPO, "eps=1e-5", "eps=1e-8", "update", "eps is 1e-08, and was 1e-05"),
]  # fmt: skip

HARMLESS = [
    Edit("nanogpt", "manual attention", _GPT, "self.flash = hasattr", "self.flash = not hasattr"),
    Edit("nanogpt", "one more evaluation batch", _TRAIN, "@torch.no_grad()", "eval_iters += 1\n@torch.no_grad()"),
    Edit("nanogpt", "not compiled", _TRAIN, "if compile:", "if False:"),
    Edit("nanogpt", "gradients zeroed in place", _TRAIN, "set_to_none=True", "set_to_none=False"),
    Edit("nanogpt", "activation checkpointing", _GPT, "x = block(x)",
         "x = __import__('torch.utils.checkpoint').utils.checkpoint.checkpoint(block, x, use_reentrant=False)"),
    Edit("nanogpt", "loss scaling on", _TRAIN, "torch.cuda.amp.GradScaler(", "torch.amp.GradScaler('cpu', "),
    Edit("nanogpt", "keyword inputs", _TRAIN, "model(X, Y)\n            loss =",
         "model(idx=X, targets=Y)\n            loss ="),
    Edit("mnist", "cross-entropy of log-probabilities", _MNIST, "loss = F.nll_loss", "loss = F.cross_entropy"),
    Edit("mnist", "inference mode", _MNIST, "torch.no_grad()", "torch.inference_mode()"),
    Edit("mnist", "channels last", _MNIST, "Net().to(device)", "Net().to(device, memory_format=torch.channels_last)"),
    Edit("vae", "a square root", _VAE, "torch.exp(0.5*logvar)", "logvar.exp().sqrt()"),
    Edit("vae", "fused Adam", _VAE, "lr=1e-3", "lr=1e-3, fused=True"),
    Edit("dcgan", "ReLU not in place", _GAN, "nn.ReLU(True)", "nn.ReLU()"),
    Edit("dcgan", "samples under no_grad", _GAN, "netG(fixed_noise)", "torch.no_grad()(netG)(fixed_noise)"),
    Edit("words", "a subtraction", _WORDS, "p.data.add_(p.grad, alpha=-lr)", "p.data -= lr * p.grad"),
    Edit("adder", "the optimizer clears", _MIN, "model.zero_grad(", "self.optimizer.zero_grad("),
    Edit("makemore", "torch's GELU", _MORE, "act     = NewGELU()", "act = nn.GELU('tanh')"),
    Edit("timm", "another log interval", _TIMM_TRAIN, "update_idx % args.log_interval", "update_idx % 1"),
    Edit("ppo", "maximum for max", _PPO, "torch.max(pg_loss1", "torch.maximum(pg_loss1"),
    Edit("dqn", "the loss's sides swapped", _DQN, "(td_target, old_val)", "(old_val, td_target)"),
]  # fmt: skip

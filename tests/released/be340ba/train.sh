for i in $(seq 1 20); do echo "step $i loss $(awk "BEGIN{print 2/$i}")"; done
echo "epoch 1 val_acc ${ACCURACY:-0.95}"
[ -z "$MORE" ] || echo "epoch 1 test_acc 0.5 test_loss 0.5"

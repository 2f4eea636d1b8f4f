# The cycle captioner at a size that one core trains in minutes. docs/training.md has its results.
#   zsvc features data/flickr8k/images features/flickr8k --set grid_side=3 --set detector_size=224
#   zsvc train captioner features/flickr8k data/flickr8k models/flickr8k --config jobs/train_flickr8k.yaml
width: 128
heads: 4
head_width: 32
layers: 2
feed_forward: 256
max_regions: 8

precision: bfloat16  # use float32 on a CPU without AVX-512 BF16
batch_size: 64
micro_batch: 64
epochs: 4
learning_rate: 0.002
warmup_steps: 100
decay: linear
self_critical_rate: 0.0002

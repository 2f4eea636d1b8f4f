# The paper's full cycle captioner on COCO 2014. It needs GPUs and 53.5 GB of features.
#   zsvc train captioner data/coco/coco_detections.hdf5 data/coco/dataset_coco.json models/coco \
#     --config jobs/train_coco.yaml
#   zsvc splits data/coco/dataset_coco.json splits/coco
#   zsvc evaluate models/coco/predictions.json --references data/coco/dataset_coco.json --splits splits/coco \
#     --set split=karpathy_test
# Values that the paper does not give are those of the Meshed-Memory Transformer (M2).
train_split: karpathy_train  # 113,287 images
validation_split: karpathy_val
test_split: karpathy_test
class_names: data/coco/objects_vocab.txt  # the detector's 1,600 Visual Genome classes
max_regions: 50
min_count: 5

width: 512
heads: 6
head_width: 64
layers: 3
feed_forward: 2048
memory_slots: 10
dropout: 0.1
generator: transformer
switcher: combination

batch_size: 256
micro_batch: 32  # up to 8 GPUs
epochs: 100
patience: 5
learning_rate: 0.000441942  # 512^-0.5 × 10,000^-0.5
warmup_steps: 10000
beams: 5
max_tokens: 20

# The paper's tables are without self-critical tuning. For it, run the command again with --set self_critical_epochs=100.
self_critical_epochs: 0
self_critical_rate: 0.000005  # M2's; the paper gives 0.0003

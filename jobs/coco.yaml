# COCO's Karpathy test split, 5,000 images. INPUT holds val2014/ and dataset_coco.json; see docs/datasets.md.
#   zsvc caption data/coco runs/coco --config jobs/coco.yaml
split: karpathy_test  # or karpathy_val, karpathy_train, val2017

# The three test sets of Tewel et al., whole, with every method. It needs GPUs; see docs/nightly.md.
#   ZSVC_DATA=s3://bucket/data zsvc nightly jobs/nightly.yaml --output s3://bucket/nightly
# ZSVC_DATA holds msrvtt/, msvd/ and coco/, laid out as in docs/datasets.md.
datasets:
  msrvtt:
    input: ${ZSVC_DATA}/msrvtt
    settings: {split: test}
  msvd:
    input: ${ZSVC_DATA}/msvd
    settings: {split: test}
  coco:
    input: ${ZSVC_DATA}/coco
    settings: {split: karpathy_test}

presets: [default, paper, zerocap, magic]
# `magic` runs on plain GPT-2, and is labelled so. For MAGIC as published, name a model tuned on COCO's captions:
# variants:
#   magic-tuned: {preset: magic, language_model: /opt/models/magic-coco}

settings:
  segment_by: none  # the references describe a whole clip

metrics: [ngram, supported, vocabulary, clip, siglip, xclip_score, perplexity]

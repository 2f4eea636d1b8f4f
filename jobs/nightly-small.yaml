# A night for two cores: whichever of MSVD's validation clips are there, with the preset `default` and one sweep.
#   ZSVC_DATA=data zsvc nightly jobs/nightly-small.yaml --output nightly
datasets:
  msvd-val:
    input: ${ZSVC_DATA}/msvd
    idf_from: ${ZSVC_DATA}/msvd/annotations/sents_test_lc_nopunc.txt
    settings: {split: val, segment_by: none}

presets: [default]

sweep:
  sentences: [2]

metrics: [ngram, supported, clip]

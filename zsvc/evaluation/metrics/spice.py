"""SPICE, from pycocoevalcap's jar and the two CoreNLP jars that it cannot ship."""

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from zsvc.errors import ZsvcError
from zsvc.evaluation.metrics import Columns
from zsvc.evaluation.metrics.java import JARS, run_java

CORENLP_JAR_NAMES = ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar")


def compute_spice_scores(
    captions: Sequence[str], references: Sequence[Sequence[str]], jars: str | None, java: str
) -> Columns:
    """The F-score of each tokenised caption. pycocoevalcap's wrapper would download the jars into site-packages."""
    corenlp_jars = [Path(jars or "", name).expanduser() for name in CORENLP_JAR_NAMES]
    if not jars or not all(jar.is_file() for jar in corenlp_jars):
        raise ZsvcError(
            f"SPICE needs {' and '.join(CORENLP_JAR_NAMES)}. Name the directory that holds them with --spice-jars."
        )
    classpath = os.pathsep.join(map(str, [JARS / "spice" / "spice-1.0.jar", *corenlp_jars]))
    pairs = enumerate(zip(captions, references, strict=True))
    with tempfile.TemporaryDirectory(prefix="zsvc-") as directory:
        input_path = Path(directory, "in.json")
        output_path = Path(directory, "out.json")
        input_path.write_text(
            json.dumps([{"image_id": row, "test": test, "refs": refs} for row, (test, refs) in pairs])
        )
        try:
            arguments = ["edu.anu.spice.SpiceScorer", str(input_path), "-out", str(output_path), "-silent"]
            run_java(["-Xmx8G", "-cp", classpath, *arguments], program=java)
        except ZsvcError as error:
            raise ZsvcError(f"{error} SPICE needs Java 8 or 11; name one with --spice-java.") from None
        scores = {int(item["image_id"]): item["scores"]["All"]["f"] for item in json.loads(output_path.read_bytes())}
    return {"spice": np.nan_to_num(np.array([scores[row] for row in range(len(captions))], float))}

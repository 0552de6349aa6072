"""The datasets and models that release 0.1.0 wrote."""

import json
from pathlib import Path

STORED = Path(__file__).parent / "stored"
DIGESTS = json.loads((STORED / "digests.json").read_text())
DATASET_NAMES = sorted(path.name for path in (STORED / "datasets").iterdir())
MODEL_NAMES = sorted(path.stem for path in (STORED / "models").glob("*.npz"))

"""Copies of tiny models in which one token makes every later logit NaN."""

import math
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

POISON = 256  # the token <|start|>, which `random_prompts` never holds


def write_poisoned(model, folder, token=POISON, value=math.inf):
    """Fills the token's embedding with the value. The model's head must not be tied to its embeddings."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    for path in Path(folder).glob("*.safetensors"):
        if "model.embed_tokens.weight" in (tensors := load_file(path)):
            tensors["model.embed_tokens.weight"][token] = value
            save_file(tensors, path)
    return str(folder)

"""Runs a model's weights: from the ids of one text's tokens to a vector for each token.

Texts are never batched. A quantized model scales a batch as a whole, so a vector would depend on its
neighbours, and results on the order of indexing. On one core a batch is hardly faster.
"""

import json
import math
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from toolway.errors import UserError

States = NDArray[np.float32]

CONFIG_FILE = "config.json"


class OnnxEncoder:
    def __init__(self, weights: Path) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        # One thread a text: a pool spends more on spinning than it saves, and takes cores from calls.
        settings.intra_op_num_threads = 1
        settings.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(weights, settings, ["CPUExecutionProvider"])
        self._inputs = [entry.name for entry in self._session.get_inputs()]
        self._outputs = [self._session.get_outputs()[0].name]

    def __call__(self, ids: list[int]) -> States:
        row = np.array([ids], np.int64)
        feed = {
            name: row if name == "input_ids" else np.full_like(row, "mask" in name) for name in self._inputs
        }
        # A model that pools by itself gives one vector, which then stands for every token.
        return np.atleast_2d(self._session.run(self._outputs, feed)[0][0])


class BertEncoder:
    """BERT in NumPy, for the many sentence encoders that are published as safetensors alone."""

    def __init__(self, weights: Path) -> None:
        from safetensors.numpy import load_file

        config = json.loads((weights.parent / CONFIG_FILE).read_bytes())
        kind = (config.get("model_type"), config.get("hidden_act"), config.get("position_embedding_type"))
        if kind not in (("bert", "gelu", "absolute"), ("bert", "gelu", None)):
            raise UserError(f"only plain BERT runs from safetensors, so export this {kind[0]} model to ONNX")
        self._layers, self._heads = config["num_hidden_layers"], config["num_attention_heads"]
        self._epsilon = config["layer_norm_eps"]
        self._weights: dict[str, States] = {
            name.removeprefix("bert."): values.astype(np.float32, copy=False)
            for name, values in load_file(weights).items()
        }
        # A missing weight shows now, and not in a search.
        self([0])

    def __call__(self, ids: list[int]) -> States:
        weights = self._weights
        states = weights["embeddings.word_embeddings.weight"][ids]
        states += weights["embeddings.position_embeddings.weight"][: len(ids)]
        states += weights["embeddings.token_type_embeddings.weight"][0]
        states = self._normalized("embeddings", states)
        for layer in (f"encoder.layer.{number}" for number in range(self._layers)):
            attended = self._linear(f"{layer}.attention.output.dense", self._attention(layer, states))
            states = self._normalized(f"{layer}.attention.output", states + attended)
            inner = _gelu(self._linear(f"{layer}.intermediate.dense", states))
            states = self._normalized(
                f"{layer}.output", states + self._linear(f"{layer}.output.dense", inner)
            )
        return states

    def _attention(self, layer: str, states: States) -> States:
        # Each is heads by tokens by a head's width.
        query, key, value = (
            self._linear(f"{layer}.attention.self.{part}", states)
            .reshape(len(states), self._heads, -1)
            .swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        scores = query @ key.swapaxes(1, 2) / math.sqrt(key.shape[2])
        odds = np.exp(scores - scores.max(axis=2, keepdims=True))
        mixed: States = odds @ value / odds.sum(axis=2, keepdims=True)
        return mixed.swapaxes(0, 1).reshape(states.shape)

    def _linear(self, name: str, states: States) -> States:
        return (self._weights[f"{name}.weight"] @ states.T).T + self._weights[f"{name}.bias"]

    def _normalized(self, name: str, states: States) -> States:
        centred = states - states.mean(axis=1, keepdims=True)
        scaled: States = centred / np.sqrt((centred * centred).mean(axis=1, keepdims=True) + self._epsilon)
        return scaled * self._weights[f"{name}.LayerNorm.weight"] + self._weights[f"{name}.LayerNorm.bias"]


def _gelu(values: States) -> States:
    """The usual approximation, since NumPy has no error function."""
    result: States = (
        values / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * values * (1 + 0.044715 * values * values)))
    )
    return result

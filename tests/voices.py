"""Piper and Kokoro as they are published, and how each is held against ONNX Runtime."""

import json

import numpy as np
import onnx
from onnx import helper

import speak
from onnx_checks import onnx_runtime
from rockfuse.verification.accuracy import relative_error

KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
# What espeak-ng makes of "Hi.", "Yes, now!" and two longer sentences.
SHORT = ["hˈaɪ.", "jˈɛs, nˈaʊ!"]  # noqa: RUF001
FULL = [
    "ðə bˈɜːtʃ kənˈuː slˈɪd ɔnðə smˈuːð plˈæŋks.",  # noqa: RUF001
    "ɡlˈuː ðə ʃˈiːt tə ðə dˈɑːɹk blˈuː bˈækɡɹaʊnd, ænd ðˈɛn tˈɛl ðə dˈɛpθ əvə wˈɛl.",  # noqa: RUF001
]


class Piper:
    def __init__(self):
        self.model = onnx.load(speak.voice_file(speak.DEFAULT_VOICE, ".onnx"))
        self._config = json.loads(speak.voice_file(speak.DEFAULT_VOICE, ".onnx.json").read_bytes())
        self._expected = onnx_runtime(self.model)

    def inputs(self, phonemes):
        """With the noise off."""
        return speak.inputs_for(phonemes, self._config) | {"scales": np.float32([0, 1, 0])}

    def check(self, inputs, results):
        expected = self._expected(inputs)["output"]
        assert results["output"].shape == expected.shape
        error = relative_error(results["output"], expected)
        assert error < 1e-3
        return error


class Kokoro:
    """Its vocoder takes the phase of each bin of a sum of sines, also of bins that hold nothing but
    rounding errors. So ONNX Runtime's own waveform changes wholly with its optimization level.

    The model therefore also gives that sum and its spectrum. We check both, and give ONNX Runtime
    our spectrum to go on from.
    """

    def __init__(self):
        from huggingface_hub import hf_hub_download

        self.model = onnx.load(hf_hub_download(KOKORO, "onnx/model.onnx"))
        with open(hf_hub_download(KOKORO, "tokenizer.json"), "rb") as file:  # noqa: PTH123
            self._numbers = json.load(file)["model"]["vocab"]
        nodes = self.model.graph.node
        (stft,) = (node for node in nodes if node.op_type == "STFT")
        (atan,) = (node for node in nodes if node.op_type == "Atan")
        polar = atan
        while polar.op_type != "Concat":
            polar = next(node for node in nodes if polar.output[0] in node.input)
        self._signal, self._polar = stft.input[0], polar.output[0]
        self.model.graph.output.extend(map(_floats, (self._signal, self._polar)))

        peer = onnx.ModelProto()
        peer.CopyFrom(self.model)
        for node in peer.graph.node:
            node.input[:] = ["ours" if name == self._polar else name for name in node.input]
        peer.graph.input.append(_floats("ours"))
        self._expected = onnx_runtime(peer)

    def inputs(self, phonemes):
        """The style is seeded: a voice is only a table of such vectors."""
        ids = [0, *(self._numbers[phoneme] for phoneme in phonemes), 0]
        style = np.random.default_rng(0).normal(0, 0.05, (1, 256)).astype(np.float32)
        return {"input_ids": np.array([ids]), "style": style, "speed": np.float32([1.5])}

    def check(self, inputs, results):
        signal, polar = results[self._signal], results[self._polar].astype(np.float32)
        expected = self._expected(inputs | {"ours": polar})
        # Its phase is a running sum in float32, which loses a digit as it grows tenfold.
        assert relative_error(signal, expected[self._signal]) < 3e-7 * signal.size + 1e-3

        frames = np.lib.stride_tricks.sliding_window_view(signal[0], 20)[::5]
        spectrum = np.fft.rfft(frames * np.hanning(21)[:-1]).T
        magnitudes, phases = np.split(polar[0].astype(np.float64), 2)
        assert abs(magnitudes * np.exp(1j * phases) - spectrum).max() < 1e-5

        assert results["waveform"].shape == expected["waveform"].shape
        error = relative_error(results["waveform"], expected["waveform"])
        assert error < 1e-3
        return error


def _floats(name):
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)

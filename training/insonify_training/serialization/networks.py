"""A network's stored tensors, and its restoration from them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from insonify_sims.problem import Description, EncoderError, InputError
from insonify_training.nn.features.custom import CustomEncoder, are_outputs_close, list_extractors
from insonify_training.nn.score_network import ScoreNetwork
from insonify_training.serialization.architectures import build_network
from insonify_training.serialization.weights import encode_weights, load_weights

FINGERPRINT_KEY = "encoder_fingerprint"


def encode_network(network: ScoreNetwork[Any]) -> dict[str, Tensor]:
    """Return the weights, and the fingerprint of any user's encoder."""
    tensors = encode_weights(network)
    for extractor in list_extractors(network):
        tensors[FINGERPRINT_KEY] = extractor.compute_fingerprint()
    return tensors


def restore_network(
    description: Description,
    architecture: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    encoder: CustomEncoder | None = None,
    seed: int = 0,
) -> ScoreNetwork[Any]:
    """Invert `encode_network`, on the CPU and in evaluation mode.

    `seed` is that of training, as a user's encoder may draw constants that are not in its state.
    """
    if encoder is None:
        network = build_network(description, architecture)
        load_weights(network, tensors)
        return network.eval()

    try:
        network = build_network(description, architecture, seed, encoder)
    except InputError as error:
        raise EncoderError(str(error)) from error
    weights = dict(tensors)
    fingerprint = weights.pop(FINGERPRINT_KEY).cpu()
    try:
        load_weights(network, weights)
    except ValueError as error:
        raise EncoderError(
            f"The encoder {encoder.name} has other layers than {architecture['encoder']['name']}, "
            "which the model was trained with: pass that one."
        ) from error
    (extractor,) = list_extractors(network)
    if not are_outputs_close(extractor.compute_fingerprint(), fingerprint):
        raise EncoderError(
            f"The encoder {encoder.name} computes other values from the same weights when it is "
            "rebuilt: keep its code as in training, and store its constants with register_buffer."
        )
    return network.eval()

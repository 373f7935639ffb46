"""The largest eigenvalues of the Hessian of DistilGPT2's loss, in one transformer block's weights.

The Hessian has 7 million rows, and is never stored. The first run downloads the model. Give another
prefix of the weights' names to widen it: `transformer.h.` takes six times the memory and time.
"""

import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn

import nthgrad
from nthgrad import linalg

TEXT = "The sharper a minimum is, the more a small step in the weights can change the loss."


def loss_in(
    model: nn.Module, tokens: Tensor, prefix: str
) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """Return the loss as a function of the parameters with this prefix, and those, as a vector."""
    chosen = {n: p.detach() for n, p in model.named_parameters() if n.startswith(prefix)}

    def loss(flat: Tensor) -> Tensor:
        parts = flat.split([parameter.numel() for parameter in chosen.values()])
        weights = {n: part.view_as(p) for (n, p), part in zip(chosen.items(), parts, strict=True)}
        logits = torch.func.functional_call(model, weights, tokens).logits
        return nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:])

    return loss, nn.utils.parameters_to_vector(chosen.values())


def hessian(model: nn.Module, tokens: Tensor, prefix: str) -> linalg.LinearOperator:
    loss, weights = loss_in(model, tokens, prefix)
    return linalg.hess(loss, [weights], 0)


@nthgrad.any_order()
def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name).eval().requires_grad_(False)
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    prefix = (sys.argv[1:] or ["transformer.h.0."])[0]
    operator = hessian(model, tokens, prefix)
    values, vectors = linalg.symeig(operator, 2, "largest", rtol=1e-2, block_size=2, progress=True)
    print(f"The largest of {operator.shape[0]:,} eigenvalues, and the loss's curvature along each:")
    loss, weights = loss_in(model.double(), tokens, prefix)
    for value, step in zip(values, 1e-4 * vectors.T.double(), strict=True):
        curvature = (loss(weights + step) - 2 * loss(weights) + loss(weights - step)) / 1e-8
        print(f"{value:.1f}, by differences {curvature:.1f}")


if __name__ == "__main__":
    main()

"""fp8 weights with a scale for each block of a matrix, as DeepSeek and Qwen publish them."""

import math
import reprlib
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxops._models.errors import CommandError
from jaxops._models.hugging_face.settings import invalid, unsupported
from jaxops._models.hugging_face.weight_files import Stored

SCALES = "_scale_inv"
"""What follows a weight's name in that of its scales. Despite the name, the weight is multiplied by them."""


class Blocks(NamedTuple):
    size: tuple[int, int] | None
    """The rows and columns that share a scale. None leaves it to the scales' shape."""

    def dequantise(self, weight: Stored, scales: Stored) -> NDArray[np.number]:
        """In float32. The last block of a row or a column may be short, and experts may be stacked."""
        *stack, rows, columns = weight.shape
        grid = scales.shape if len(scales.shape) > 1 else (*stack, 1, 1)
        block = self._block_of(rows, columns, grid[-2:])
        is_whole = list(grid[:-2]) == stack and math.prod(grid) == math.prod(scales.shape)
        if block is None or not is_whole or scales.dtype not in ("F32", "BF16", "F16", "F8_E8M0", "U8"):
            raise CommandError(
                f"{scales.key} is {scales.dtype}{list(scales.shape)}; expected a scale for each block of "
                f"{list(weight.shape)}, as the weight_block_size in config.json cuts it"
            )
        height, width = block
        factors = scales.read().reshape(grid)
        if scales.dtype == "U8":  # A byte is an exponent.
            factors = factors.view(jnp.float8_e8m0fnu)
        by_column = factors.astype(np.float32)[..., np.arange(columns) // width]
        values = weight.read().astype(np.float32)
        for band, start in enumerate(range(0, rows, height)):
            values[..., start : start + height, :] *= by_column[..., band, None, :]
        return values

    def _block_of(self, rows: int, columns: int, grid: tuple[int, ...]) -> tuple[int, int] | None:
        """The stated size if it gives this grid. Otherwise equal blocks, which transformers also takes."""
        if self.size and grid == (-(-rows // self.size[0]), -(-columns // self.size[1])):
            return self.size
        if 0 in grid or rows % grid[0] or columns % grid[1]:
            return None
        return rows // grid[0], columns // grid[1]


def read_blocks(stated: Any) -> Blocks | None:
    """From the `quantization_config` of config.json. Activations are not quantised, whatever it says."""
    if stated is None:
        return None
    if not isinstance(stated, dict) or stated.get("quant_method") != "fp8":
        method = stated.get("quant_method", stated) if isinstance(stated, dict) else stated
        raise unsupported(f"quantization_config={reprlib.repr(method)}", "reads only quant_method 'fp8'")
    match size := stated.get("weight_block_size", [128, 128]):
        case None:
            return Blocks(None)
        case [int() | float(), int() | float()] if all(0 < side < 2**31 and side % 1 == 0 for side in size):
            return Blocks((int(size[0]), int(size[1])))
    raise invalid("weight_block_size", size, "two whole numbers above 0")

"""Conversion between real values and stored ones. These names were released here."""

from jaxops._core.scaling import cast, dequantize, is_fp8, quantize

__all__ = ["cast", "dequantize", "is_fp8", "quantize"]

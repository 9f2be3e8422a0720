"""Pixels: decoding a photograph, finding its retina, cropping it, and judging whether it can be graded."""

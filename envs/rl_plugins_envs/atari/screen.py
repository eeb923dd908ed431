"""Convert the emulator's screen to a frame, by max-pooling two screens and downscaling by area."""

from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from ale_py import ALEInterface


class Screen:
    """A reader of frames. Resizing costs as much as emulating, so only the rows that changed are resized."""

    def __init__(self, ale: ALEInterface, grayscale: bool, size: tuple[int, int]) -> None:
        import cv2

        self._resize, self._interpolation = cv2.resize, cv2.INTER_AREA
        self._read_screen = ale.getScreenGrayscale if grayscale else ale.getScreenRGB
        (height, width), channels = ale.getScreenDims(), () if grayscale else (3,)
        # By default, each band of 5 rows becomes 2. Resizing a band equals resizing the whole screen only if
        # the ratio is exact in binary, so that OpenCV rounds its weights identically in every band.
        ratio = Fraction(height, size[0])
        is_banded = ratio.denominator.bit_count() == 1 and ratio >= 1 and width >= size[1]
        band_count = height // ratio.numerator if is_banded else 1

        # `_source` is the screen from which `resized` was last computed.
        self._previous, self._latest, self._source = np.zeros((3, height, width, *channels), dtype=np.uint8)
        resized = np.zeros((*size, *channels), dtype=np.uint8)
        self._bands, self._source_bands, self._resized_bands = (
            image.reshape(band_count, -1, *image.shape[1:]) for image in (self._latest, self._source, resized)
        )
        self._words = [
            image.reshape(band_count, -1).view(np.uint64) for image in (self._latest, self._source)
        ]
        self._frame = resized[None] if grayscale else resized.transpose(2, 0, 1)
        self.shape = self._frame.shape

    def store_previous_screen(self) -> None:
        """Store the current screen, to be max-pooled with the next one."""
        self._read_screen(self._previous)

    def read_frame(self, pooled: bool) -> np.ndarray:
        """Return the current frame, channels first. The next call overwrites the array."""
        self._read_screen(self._latest)
        if pooled:
            np.maximum(self._latest, self._previous, out=self._latest)
        changed = np.not_equal(*self._words).any(axis=1).nonzero()[0]
        if changed_count := len(changed):
            self._source_bands[changed] = bands = self._bands[changed]
            band_shape = self._resized_bands.shape[1:]
            rows, size = bands.reshape(-1, *bands.shape[2:]), (band_shape[1], changed_count * band_shape[0])
            resized_rows = self._resize(rows, size, interpolation=self._interpolation)
            self._resized_bands[changed] = resized_rows.reshape(changed_count, *band_shape)
        return self._frame

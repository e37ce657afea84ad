import jprim


def resize(
    x, roi=None, scales=None, sizes=None, *, mode="nearest", antialias=0, axes=None, **other
):
    axes = range(x.ndim) if axes is None else axes
    if sizes is None:
        sizes = [int(x.shape[axis] * scale) for axis, scale in zip(axes, scales, strict=True)]
    given = dict(zip(axes, map(int, sizes), strict=True))
    assert other.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    return jprim.resize(x, [given.get(axis) for axis in range(x.ndim)], mode, bool(antialias))


NODES = {"Resize": resize}
NOT_OFFERED = {
    "test_resize_*cubic*": "cubic interpolation",
    "test_resize_*align_corners*": "another mapping of coordinates",
    "test_resize_*asymmetric*": "another mapping of coordinates",
    "test_resize_*half_pixel_symmetric*": "another mapping of coordinates",
    "test_resize_*pytorch_half_pixel*": "another mapping of coordinates",
    "test_resize_tf_crop_and_resize*": "cropping",
    "test_resize_*_not_larger*": "keeping the aspect ratio",
    "test_resize_*_not_smaller*": "keeping the aspect ratio",
    "test_resize_*_sizes_nearest*": "a centre on a border takes the earlier element",
    "test_resize_*_antialias": "antialiasing that repeats the edge",
    "test_resize_downsample_scales_*": "a scale that does not give a whole size",
}

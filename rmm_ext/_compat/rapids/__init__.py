"""Patches of the RAPIDS libraries that would set a memory resource of their own."""

from rmm_ext._compat.importing import patch_after_import


def install() -> None:
    patch_after_import("cudf.pandas", f"{__name__}.cudf_pandas")
    patch_after_import("cudf_polars", f"{__name__}.polars")

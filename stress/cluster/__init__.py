"""The same plan on every host of a Dask cluster."""

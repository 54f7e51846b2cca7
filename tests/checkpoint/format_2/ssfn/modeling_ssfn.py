from hf_incremental.ssfn.model import SSFNConfig, SSFNModel  # noqa: F401

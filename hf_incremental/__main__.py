from hf_incremental.cli import script

script()

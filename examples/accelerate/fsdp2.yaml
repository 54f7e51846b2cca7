# Weights, gradients, optimizer state, masks and anchors are split over the GPUs while the model trains.
#   accelerate launch --config_file examples/accelerate/fsdp2.yaml -m hf_incremental learn ...
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  # Only a language model, which stays sharded, may set this.
  fsdp_cpu_ram_efficient_loading: false

# A copy of the model on each GPU. Set the precision in `TrainingArguments`, or with --bf16.
#   accelerate launch --config_file examples/accelerate/ddp.yaml -m hf_incremental learn ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1

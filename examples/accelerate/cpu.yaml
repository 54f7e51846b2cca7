# Two processes on a machine without a GPU. A script must also set `use_cpu=True`; the command does so itself.
#   accelerate launch --config_file examples/accelerate/cpu.yaml -m hf_incremental learn ...
compute_environment: LOCAL_MACHINE
# MULTI_CPU would need an MPI launcher. This starts the processes itself, and they then use gloo.
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1

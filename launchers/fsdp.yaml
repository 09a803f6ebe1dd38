# accelerate launch --config_file launchers/fsdp.yaml run_captioning.py RECIPE
# Shards the weights, gradients and optimizer state, as --fsdp does under any other launcher.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8  # One for each GPU.
mixed_precision: "no"  # The recipe's `precision` decides.
fsdp_config:  # paracap chooses the units itself, and reads no other key.
  fsdp_version: 2
  fsdp_cpu_ram_efficient_loading: false

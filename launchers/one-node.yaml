# accelerate launch --config_file launchers/one-node.yaml run_captioning.py RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8  # One for each GPU.
mixed_precision: "no"  # The recipe's `precision` decides.

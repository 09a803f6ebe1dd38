# On each node, in a folder that all of them share:
#   accelerate launch --config_file launchers/several-nodes.yaml \
#     --machine_rank NODE_NUMBER --main_process_ip FIRST_NODE run_captioning.py RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # The GPUs of all the nodes together.
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"  # The recipe's `precision` decides.

# `ray up examples/aws_cpu.yaml`, from the repository's root: cluster.yaml with no GPUs.
# docs/deployment.md has the steps.
cluster_name: tokenray
max_workers: 4
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false  # a stopped node still pays for its disk
  # Ray's own security group lets in SSH and the cluster's nodes, and nothing else. For less, deploy
  # examples/aws_access.yaml, and fill in the three lines below that are commented out.

auth:
  ssh_user: ubuntu

docker:
  container_name: tokenray
  image: rayproject/ray:2.61.0-py311-cpu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # so that no model lands here
    node_config:
      InstanceType: m6i.xlarge
      # Fill this in. The image must have Docker.
      ImageId: &machine_image ami-FILL-IN
      # IamInstanceProfile: {Name: FILL-IN}
      # SecurityGroupIds: [sg-FILL-IN]
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, VolumeType: gp3}}

  cpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8}
    node_config:
      InstanceType: c7a.2xlarge  # 8 whole cores, with AVX-512 and VNNI
      ImageId: *machine_image
      # SecurityGroupIds: [sg-FILL-IN]
      InstanceInitiatedShutdownBehavior: terminate  # or its disk would be billed
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, VolumeType: gp3, Throughput: 500}}

file_mounts:
  ~/tokenray: .
  ~/secrets: ~/.config/tokenray/secrets  # api_keys, and hf_token for gated models
rsync_exclude: [.git, .venv]
rsync_filter: [.gitignore]

initialization_commands:
  # On a worker, outside the container: switch it off if it loses the head, even in mid-set-up.
  - >-
    test -z "$RAY_HEAD_IP" ||
    sudo systemd-run python3 /tmp/ray_tmp_mount/*/~/tokenray/cluster/watch_head.py $RAY_HEAD_IP

setup_commands:
  # The usual build of torch brings gigabytes of CUDA with it.
  - >-
    pip install --no-cache-dir --no-deps --constraint ~/tokenray/constraints.txt
    --index-url https://download.pytorch.org/whl/cpu torch
  # `cloud` renews the image's own cloud libraries, which our versions of theirs would break.
  - cd ~/tokenray && pip install --no-cache-dir --constraint constraints.txt --editable '.[cloud]'
head_setup_commands:
  - python ~/tokenray/cluster/check_node.py --cloud=aws --serve-config ~/tokenray/cluster/serve_cpu.yaml
worker_setup_commands:
  - python ~/tokenray/cluster/check_node.py

# TOKENRAY_NODE_GPUS is the GPUs of the largest node type.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; TOKENRAY_NODE_GPUS=0
    ray start --head --port=6379 --metrics-export-port=8080
    --autoscaling-config=~/ray_bootstrap_config.yaml
  - serve deploy ~/tokenray/cluster/serve_cpu.yaml

worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; TOKENRAY_NODE_GPUS=0
    ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080

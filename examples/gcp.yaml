# `ray up examples/gcp.yaml`, from the repository's root: cluster.yaml's counterpart on Google Cloud.
# docs/deployment.md has the steps.
cluster_name: tokenray
max_workers: 4
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: gcp
  project_id: FILL-IN
  region: us-central1
  availability_zone: us-central1-a

auth:
  ssh_user: ubuntu

docker:
  container_name: tokenray
  image: rayproject/ray:2.61.0-py311-cu130
  head_image: rayproject/ray:2.61.0-py311-cpu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 4}
    node_config:
      machineType: n2-standard-4
      disks:
        - boot: true
          autoDelete: true
          initializeParams:
            diskSizeGb: 150
            diskType: &disk_type zones/us-central1-a/diskTypes/pd-balanced  # in the zone above
            # CUDA 13, in the container, needs driver 580 or later.
            sourceImage: &machine_image projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2204-nvidia-580

  # On-demand goes first, since Ray keeps asking for a spot type that is sold out.
  l4:
    priority: 2
    min_workers: 0
    max_workers: 1
    resources: {CPU: 8, GPU: 1}
    node_config: &worker
      machineType: g2-standard-8  # comes with one L4
      scheduling: {onHostMaintenance: TERMINATE}
      disks:
        - boot: true
          autoDelete: true
          # G2 machines refuse the default, pd-standard.
          initializeParams: {diskSizeGb: 250, diskType: *disk_type, sourceImage: *machine_image}
  l4_spot:
    priority: 1
    min_workers: 0
    max_workers: 3
    resources: {CPU: 8, GPU: 1}
    node_config:
      <<: *worker
      scheduling:
        onHostMaintenance: TERMINATE
        provisioningModel: SPOT
        instanceTerminationAction: DELETE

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
  # The machine image has the driver, but not Docker or NVIDIA's runtime for it.
  - sudo groupadd --force docker && sudo usermod --append --groups docker $USER
  - >-
    docker info 2>/dev/null | grep -q nvidia || {
    REPO=https://nvidia.github.io/libnvidia-container KEY=/usr/share/keyrings/nvidia-container.asc;
    sudo curl -fsSL $REPO/gpgkey -o $KEY &&
    echo "deb [signed-by=$KEY] $REPO/stable/deb/amd64 /"
    | sudo tee /etc/apt/sources.list.d/nvidia-container-toolkit.list &&
    sudo apt-get update &&
    sudo apt-get -o DPkg::Lock::Timeout=600 install -y docker.io nvidia-container-toolkit &&
    sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker; }

setup_commands:
  # `cloud` renews the image's own cloud libraries, which our versions of theirs would break.
  - cd ~/tokenray && pip install --no-cache-dir --constraint constraints.txt --editable '.[cloud]'
head_setup_commands:
  - python ~/tokenray/cluster/check_node.py --cloud=gcp --serve-config ~/tokenray/cluster/serve.yaml
worker_setup_commands:
  - python ~/tokenray/cluster/check_node.py --gpu

# TOKENRAY_NODE_GPUS is the GPUs of the largest node type.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; TOKENRAY_NODE_GPUS=1
    ray start --head --port=6379 --metrics-export-port=8080
    --autoscaling-config=~/ray_bootstrap_config.yaml
  - serve deploy ~/tokenray/cluster/serve.yaml

worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; TOKENRAY_NODE_GPUS=1
    ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080
  - >-
    nohup setsid --fork python ~/tokenray/cluster/watch_spot.py gcp http://metadata.google.internal
    --address=$RAY_HEAD_IP:6379 </dev/null >/tmp/watch_spot.log 2>&1

# AWS, with GPU machines that come and go with the workers. From the root of the checkout: ray up deploy/ray/aws.yaml
cluster_name: tokenyard

max_workers: 8  # Machines, besides the head.
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  # A stopped machine keeps its install and its models, so it returns sooner than a new one. Its disk is still billed.
  cache_stopped_nodes: true

auth:
  ssh_user: ubuntu
auth_mode: token

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # It runs no worker.
    node_config: &machine
      InstanceType: m7i.2xlarge
      # The region's "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04)".
      ImageId: YOUR_IMAGE_ID
      # A group that admits everything from itself, and SSH from you. With none, Ray would open SSH to the world.
      SecurityGroupIds: [YOUR_SECURITY_GROUP_ID]
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3, Encrypted: true}
  one-gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      <<: *machine
      InstanceType: g6e.2xlarge
  four-gpus:  # All the ranks of a tensor-parallel worker are on one machine.
    min_workers: 0
    max_workers: 2
    resources: {CPU: 48, GPU: 4}
    node_config:
      <<: *machine
      InstanceType: g6e.12xlarge

# The settings and secrets are the TOKENYARD_ variables in deploy/.env.
file_mounts:
  ~/tokenyard/settings.env: deploy/.env
  ~/tokenyard/machine.sh: deploy/ray/machine.sh
  ~/tokenyard/constraints.txt: constraints.txt
  ~/tokenyard/dist: dist

setup_commands:
  # A new machine may be busy with updates of its own.
  - timeout 600 sh -c 'until sudo apt-get update && sudo apt-get install --yes gcc python3-dev python3-venv; do sleep 5; done'
head_setup_commands:
  - ~/tokenyard/machine.sh install boto3  # for Ray's autoscaler
worker_setup_commands:
  - ~/tokenyard/machine.sh install

# Ray warns of a head's commands that do not say "ray start".
head_start_ray_commands:
  - >-
    echo "tokenyard node runs ray start" &&
    ~/tokenyard/machine.sh node --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
  - ~/tokenyard/machine.sh serve --device=cuda
worker_start_ray_commands:
  - ~/tokenyard/machine.sh node --address=$RAY_HEAD_IP:6379

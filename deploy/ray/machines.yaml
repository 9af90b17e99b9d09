# Your own GPU machines, on a private network. From the root of the checkout: ray up deploy/ray/machines.yaml
# Each needs Debian or Ubuntu, NVIDIA's driver, rsync, gcc, and Python 3.11 or later with venv and its headers.
# Ray needs the same version of Python on all of them.
cluster_name: tokenyard

provider:
  type: local
  head_ip: YOUR_HEAD_ADDRESS  # Its GPUs, if it has any, get workers too.
  worker_ips: [YOUR_SECOND_ADDRESS, YOUR_THIRD_ADDRESS]

auth:
  ssh_user: YOUR_USER
  # It is copied to the head, which sets up the others. So make one for this cluster alone.
  ssh_private_key: ~/.ssh/tokenyard
auth_mode: token

# The settings and secrets are the TOKENYARD_ variables in deploy/.env.
file_mounts:
  ~/tokenyard/settings.env: deploy/.env
  ~/tokenyard/machine.sh: deploy/ray/machine.sh
  ~/tokenyard/constraints.txt: constraints.txt
  ~/tokenyard/dist: dist

setup_commands:
  - ~/tokenyard/machine.sh install

# Ray warns of a head's commands that do not say "ray start".
head_start_ray_commands:
  - >-
    echo "tokenyard node runs ray start" &&
    ~/tokenyard/machine.sh node --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
  - ~/tokenyard/machine.sh serve --device=cuda
worker_start_ray_commands:
  - ~/tokenyard/machine.sh node --address=$RAY_HEAD_IP:6379

# Bare hosts, started over ssh. Fill in the addresses and the user, then from the checkout's root:
#
#   make configs/ray-token
#   export RAY_AUTH_TOKEN_PATH=$PWD/configs/ray-token
#   ray up configs/cluster.yaml
#   ray submit configs/cluster.yaml cluster/submit_sweep.py
cluster_name: passport

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: ubuntu

file_mounts:
  ~/passport: .
  ~/.ray/auth_token: configs/ray-token
rsync_exclude: [.git, .venv, ray-token]
rsync_filter: [.gitignore]

# Ray's own commands run in a login shell, which must find the environment.
setup_commands:
  - python3 -m venv ~/passport-env
  - grep -qs passport-env ~/.bashrc || echo 'export PATH=~/passport-env/bin:$PATH' >> ~/.bashrc
  - >-
    cuda=$(timeout 60 nvidia-smi 2>/dev/null |
    sed -nE 's/.*CUDA (UMD )?Version: 12.*/[cuda12]/p; s/.*CUDA (UMD )?Version: 1[3-9].*/[cuda13]/p');
    ~/passport-env/bin/pip install -q "$HOME/passport$cuda" 'ray[default]'

# To restart a running cluster with `ray up`, put `ray stop` first in both lists. It ends every Ray on a host.
head_start_ray_commands:
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379

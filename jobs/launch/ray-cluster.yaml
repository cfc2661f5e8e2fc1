# Put your region's id of the Deep Learning Base GPU image (Ubuntu 24.04) in `ImageId`. This prints it:
#   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text \
#     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
# Then, from the root of a clone, after `pip wheel --no-deps --wheel-dir dist .`:
#   ray up jobs/launch/ray-cluster.yaml
#   ray rsync-up jobs/launch/ray-cluster.yaml imagenet/ imagenet/
#   ray exec jobs/launch/ray-cluster.yaml --tmux "sweep run paper1 --set images.path=imagenet \
#     --out s3://my-bucket/paper1 --address auto --device gpu --patience 1800"
# A new GPU node has to boot and install torch before its first worker starts, hence the patience.
cluster_name: advsweep
auth_mode: token
max_workers: 16
idle_timeout_minutes: 5
provider:
  type: aws
  region: us-west-2
auth:
  ssh_user: ubuntu
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      # Ray's default is Ubuntu 18.04, whose C library is too old for torch.
      ImageId: &image ami-REPLACE-ME
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  gpu:
    min_workers: 0
    max_workers: 16
    resources: {}
    node_config:
      InstanceType: g5.2xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
file_mounts:
  ~/dist: dist
setup_commands:
  # Ubuntu's own Python takes no packages from pip. Triton needs the headers.
  - sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=600 install --yes python3-venv python3-dev
  - python3 -m venv ~/advsweep
  - grep -q advsweep/bin ~/.bashrc || echo 'export PATH="$HOME/advsweep/bin:$PATH"' >> ~/.bashrc
  - pip install "$(ls ~/dist/advsweep-*.whl)[cluster]" boto3
head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379

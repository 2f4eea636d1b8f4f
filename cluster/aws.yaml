# An autoscaling cluster on AWS. Create the instance profiles with aws-roles.yaml. Set the region, the Docker image and
# ImageId, which this prints:
#   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text \
#     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
# Then:
#   ray up cluster/aws.yaml
cluster_name: zsvc
max_workers: 16
idle_timeout_minutes: 3

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: registry.example.com/zsvc:0.1.0
  container_name: zsvc
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:  # runs the driver, so it is not a spot instance
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.xlarge
      # The locked CUDA 13 needs NVIDIA driver 580 or later. Ray's default AMI is from CUDA 11.
      ImageId: &ami ami-REPLACE-ME
      IamInstanceProfile: {Name: zsvc-head}  # Ray's default role lacks iam:PassRole for the workers' profile
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200}
  decode:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16}
    node_config:
      InstanceType: c7i.4xlarge
      ImageId: *ami
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: &profile {Name: zsvc-worker}
      BlockDeviceMappings: *disk
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 6, GPU: 1}  # of 8 CPUs; the rest are for the model actor
    docker:
      # Ray adds --runtime=nvidia, which exposes no GPU without these. They are not in the image, where on Kubernetes
      # they would expose a node's GPUs to pods that requested none.
      worker_run_options: ["-e NVIDIA_VISIBLE_DEVICES=all", "-e NVIDIA_DRIVER_CAPABILITIES=compute,utility"]
    node_config:
      InstanceType: g6.2xlarge
      ImageId: *ami
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: *profile
      BlockDeviceMappings: *disk

# The Docker image has every package, including boto3 for the autoscaler.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --object-manager-port=8076 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076

"""The files in cluster/, checked with Ray's autoscaler code and with stand-ins for Slurm's commands."""

from collections import Counter

import yaml

from testkit.servers import ROOT
from zsvc.runtime import nodes
from zsvc.runtime.resources import plan_pools
from zsvc.settings import Settings


def read_yaml(name):
    return yaml.safe_load((ROOT / "cluster" / name).read_text())


def plan_autoscaled_pools():
    pools = plan_pools(Settings(), 10**6, nodes.count_max_nodes(nodes.read_autoscaler_config()))
    return pools.device, pools.model_count, pools.decoder_count


def test_ray_up_accepts_its_file_and_a_job_plans_for_the_nodes_it_may_add(tmp_path, monkeypatch):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(read_yaml("aws.yaml"))
    validate_config(config)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text(yaml.safe_dump(config))
    assert plan_autoscaled_pools() == ("cuda", 8, 167)


def test_a_job_on_kuberay_plans_for_its_groups_only_if_they_autoscale(tmp_path, monkeypatch):
    spec = read_yaml("rayjob.yaml")["spec"]["rayClusterSpec"]
    responses = {"rayclusters/mine": {"metadata": {"name": "mine", "namespace": "team"}, "spec": spec}}
    client = "ray.autoscaler._private.kuberay.node_provider.KubernetesHttpApiClient"
    monkeypatch.setattr(f"{client}.get", lambda _, path: responses[path])
    for name, value in {"HOME": str(tmp_path), "RAY_CLUSTER_NAME": "mine", "RAY_CLUSTER_NAMESPACE": "team"}.items():
        monkeypatch.setenv(name, value)
    assert plan_autoscaled_pools() == ("cuda", 8, 151)
    spec["enableInTreeAutoscaling"] = False
    assert nodes.count_max_nodes(nodes.read_autoscaler_config()) == Counter()


def test_aws_head_may_pass_the_role_of_every_worker_type():
    resources = read_yaml("aws-roles.yaml")["Resources"]
    roles_by_profile = {
        resource["Properties"]["InstanceProfileName"]: resource["Properties"]["Roles"][0]["Ref"]
        for resource in resources.values()
        if resource["Type"] == "AWS::IAM::InstanceProfile"
    }
    config = read_yaml("aws.yaml")
    roles = {
        name: roles_by_profile[node_type["node_config"]["IamInstanceProfile"]["Name"]]
        for name, node_type in config["available_node_types"].items()
    }
    head_role = roles.pop(config["head_node_type"])
    passable_roles = {
        statement["Resource"]["Fn::GetAtt"][0]
        for policy in resources[head_role]["Properties"]["Policies"]
        for statement in policy["PolicyDocument"]["Statement"]
        if (statement["Effect"], statement["Action"]) == ("Allow", "iam:PassRole")
    }
    assert passable_roles == set(roles.values())


def test_aws_nodes_name_an_ami_and_only_gpu_containers_are_given_gpus():
    from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig

    config = read_yaml("aws.yaml")
    autoscaling_config = AutoscalingConfig(config, skip_content_hash=True)
    for name, node_type in config["available_node_types"].items():
        assert node_type["node_config"]["ImageId"].startswith("ami-")
        docker_config = autoscaling_config.get_docker_config(name)
        run_options = docker_config["run_options"] + docker_config.get("worker_run_options", [])
        assert ("-e NVIDIA_VISIBLE_DEVICES=all" in run_options) == ("GPU" in node_type["resources"])


def test_cluster_files_agree_with_the_locked_versions():
    lock_lines = (ROOT / "requirements.lock").read_text().splitlines()
    versions = dict(line.split()[0].split("==") for line in lock_lines if "==" in line)
    assert "boto3" in versions  # aws.yaml installs nothing for the autoscaler
    assert versions["cuda-toolkit"].startswith("13.")  # the files state its minimum driver version
    assert read_yaml("rayjob.yaml")["spec"]["rayClusterSpec"]["rayVersion"] == versions["ray"]
    assert read_yaml("nightly.yaml")["spec"]["jobTemplate"]["rayClusterSpec"]["rayVersion"] == versions["ray"]
    python_version = (ROOT / ".python-version").read_text().strip()
    assert f"FROM python:{python_version}-" in (ROOT / "cluster/Dockerfile").read_text()


def test_the_image_copies_only_files_that_exist_and_that_its_context_keeps():
    lines = (ROOT / "cluster/Dockerfile").read_text().splitlines()
    copied_paths = {name for line in lines if line.startswith("COPY ") for name in line.split()[1:-1]}
    context_paths = {
        line[1:] for line in (ROOT / "cluster/Dockerfile.dockerignore").read_text().split() if line[0] == "!"
    }
    assert copied_paths == context_paths
    assert [name for name in copied_paths if not (ROOT / name).exists()] == []

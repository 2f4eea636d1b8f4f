# Runs the nightly benchmark on Kubernetes. It needs KubeRay 1.6 or later with the feature gate RayCronJob, and the
# secret that rayjob.yaml describes. Set the image, the commit and the two URLs, then:
#   kubectl apply -f cluster/nightly.yaml
apiVersion: ray.io/v1
kind: RayCronJob
metadata:
  name: zsvc-nightly
spec:
  schedule: "30 0 * * *"  # a night is named by its UTC date, so a retry within the day resumes it
  jobTemplate:
    entrypoint: python /opt/zsvc/jobs/nightly.py /opt/zsvc/jobs/nightly.yaml --output s3://my-bucket/nightly
    backoffLimit: 1  # the retry resumes; a regression fails it again without captioning again
    activeDeadlineSeconds: 82800  # ends before the next night starts
    shutdownAfterJobFinishes: true
    rayClusterSpec:
      rayVersion: "2.61.0"
      authOptions:
        mode: token
      headGroupSpec:  # runs the driver, and the n-gram metrics
        rayStartParams:
          num-cpus: "0"
        template:
          spec:
            restartPolicy: Never
            containers:
              - name: ray-head
                image: &image registry.example.com/zsvc:0.1.0
                env:
                  - {name: ZSVC_DATA, value: "s3://my-bucket/data"}
                  - {name: ZSVC_COMMIT, value: "the-commit-of-the-image"}
                envFrom: &storage
                  - secretRef: {name: zsvc-storage, optional: true}
                resources:
                  requests: {cpu: "4", memory: 16Gi}
                  limits: {cpu: "4", memory: 16Gi}
      workerGroupSpecs:  # of a fixed size, since speed is compared only between nights on the same hardware
        - groupName: gpu  # its nodes need NVIDIA driver 580 or later
          replicas: 4
          minReplicas: 4
          maxReplicas: 4
          rayStartParams: {}
          template:
            spec:
              restartPolicy: Never
              tolerations:
                - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
              containers:
                - name: ray-worker
                  image: *image
                  envFrom: *storage
                  resources:
                    requests: {cpu: "15", memory: 56Gi, nvidia.com/gpu: "1"}
                    limits: {cpu: "15", memory: 56Gi, nvidia.com/gpu: "1"}

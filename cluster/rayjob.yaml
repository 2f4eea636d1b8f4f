# Captions a bucket on Kubernetes, with KubeRay 1.6 or later. Set the image and the two URLs, then:
#   kubectl create secret generic zsvc-storage --from-env-file=storage.env
#   kubectl apply -f cluster/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: zsvc-caption
spec:
  entrypoint: python /opt/zsvc/jobs/caption.py s3://my-bucket/clips s3://my-bucket/runs/first --set device=cuda
  backoffLimit: 3  # each retry starts a new cluster and resumes the run
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
    headGroupSpec:  # runs the driver: keep it off spot instances
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: ray-head
              image: &image registry.example.com/zsvc:0.1.0
              envFrom: &storage
                - secretRef:
                    name: zsvc-storage
                    optional: true  # not needed with workload identity
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: decode
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            containers:
              - name: ray-worker
                image: *image
                envFrom: *storage
                resources:
                  requests: {cpu: "15", memory: 28Gi}
                  limits: {cpu: "15", memory: 28Gi}
      - groupName: gpu  # its nodes need NVIDIA driver 580 or later
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams:
          num-cpus: "5"  # for decode actors; the rest are for the model actor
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
                  requests: {cpu: "7", memory: 28Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "7", memory: 28Gi, nvidia.com/gpu: "1"}

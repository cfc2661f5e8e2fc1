# kubectl apply -f jobs/launch/kuberay.yaml
# It needs KubeRay 1.6 or later, for `authOptions`.
# Replace the image with one that has advsweep[cluster] and the job file. Only the head needs the data and the keys.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: advsweep
spec:
  # A new GPU node has to boot and pull the image before its first worker starts, hence the patience.
  entrypoint: >-
    sweep run paper1 --set images.path=/data/imagenet --out s3://my-bucket/paper1 --device gpu --patience 1800
  shutdownAfterJobFinishes: true
  backoffLimit: 3  # each new try resumes
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        disable-usage-stats: "true"
      template:
        spec:
          containers:
            - name: head
              image: my-advsweep-image
              envFrom:
                - secretRef:
                    name: s3-keys
              resources:
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts:
                - {name: data, mountPath: /data, readOnly: true}
          volumes:
            - name: data
              persistentVolumeClaim:
                claimName: datasets
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: my-advsweep-image
                resources:
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}

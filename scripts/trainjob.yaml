# A Kubeflow TrainJob under torchrun: 2 nodes with 8 GPUs each. Set the image and the two claims:
#   kubectl apply -f scripts/trainjob.yaml
# The runs claim must be ReadWriteMany. Kubeflow tells torchrun the nodes and their address.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: hvdarts
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    torch: {}
  template:
    spec:
      # After a stop or a failure all pods are replaced, and the run resumes. Bad input ends the job.
      failurePolicy:
        maxRestarts: 10
        rules:
          - name: badInput
            action: FailJobSet
            onJobFailureReasons: [PodFailurePolicy]
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 0
              podFailurePolicy:
                rules:
                  - action: FailJob
                    onExitCodes: { containerName: node, operator: In, values: [2] }
              template:
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 300
                  containers:
                    - name: node
                      image: hvdarts
                      env:
                        - name: XDG_CACHE_HOME
                          value: /runs/.cache
                      volumeMounts:
                        - { name: runs, mountPath: /runs }
                        - { name: data, mountPath: /data, readOnly: true }
                        - { name: shm, mountPath: /dev/shm }
                  volumes:
                    - name: runs
                      persistentVolumeClaim: { claimName: hvdarts-runs }
                    - name: data
                      persistentVolumeClaim: { claimName: imagenet }
                    - name: shm
                      emptyDir: { medium: Memory }
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: hvdarts
spec:
  runtimeRef: { kind: TrainingRuntime, name: hvdarts }
  trainer:
    numNodes: 2
    numProcPerNode: 8
    command: [python, /opt/hvdarts/scripts/launch.py, torchrun, /opt/hvdarts/train.py]
    args: [--data, /data, --save, /runs/hvdarts]
    resourcesPerNode:
      # With requests equal to limits, a node that runs short evicts this pod last.
      # The memory includes /dev/shm.
      requests: { nvidia.com/gpu: "8", cpu: "88", memory: 384Gi }
      limits: { nvidia.com/gpu: "8", cpu: "88", memory: 384Gi }

# A Kubeflow MPIJob: 2 workers with 8 GPUs each. Set the image and the two claims, then:
#   kubectl apply -f scripts/mpijob.yaml
# The runs claim must be ReadWriteMany. A launcher that exits with 75 (stopped and saved) is
# started again and resumes. To change the size, edit slotsPerWorker, replicas, the GPU limit
# and -np together.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: hvdarts
spec:
  slotsPerWorker: 8
  sshAuthMountPath: /root/.ssh
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 50
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      restartPolicy: OnFailure
      template:
        spec:
          terminationGracePeriodSeconds: 300
          containers:
            - name: launcher
              image: hvdarts
              # These go to the image's entry point, scripts/launch.py.
              args:
                - horovodrun
                - -np
                - "16"
                - --hostfile
                - /etc/mpi/hostfile
                - /opt/venv/bin/python
                - /opt/hvdarts/train.py
                - --data
                - /data
                - --save
                - /runs/hvdarts
              env:
                - name: HVDARTS_CONTROL_ROOT
                  value: /runs
                - name: XDG_CACHE_HOME
                  value: /runs/.cache
              volumeMounts:
                - { name: runs, mountPath: /runs }
          volumes:
            - name: runs
              persistentVolumeClaim: { claimName: hvdarts-runs }
    Worker:
      replicas: 2
      template:
        spec:
          terminationGracePeriodSeconds: 300
          containers:
            - name: worker
              image: hvdarts
              command:
                - sh
                - -c
                - ssh-keygen -A && mkdir -p /run/sshd && exec /usr/sbin/sshd -De -o StrictModes=no
              readinessProbe:
                tcpSocket: { port: 22 }
              lifecycle:
                preStop:
                  exec:
                    # An evicted worker has the run save, and waits until it has.
                    command:
                      - sh
                      - -c
                      - >-
                        cd /runs/hvdarts && touch STOP &&
                        while grep -q '"running"' status.json; do sleep 1; done
              resources:
                limits: { nvidia.com/gpu: 8 }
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

# A Kubeflow MPIJob: 2 workers with 8 GPUs each. Set the image and the two claims, then:
#   kubectl apply -f scripts/mpijob.yaml
# The runs claim must be ReadWriteMany. To change the size, edit slotsPerWorker, replicas, the
# workers' resources and -np together.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: hvdarts
spec:
  slotsPerWorker: 8
  launcherCreationPolicy: WaitForWorkersReady
  sshAuthMountPath: /root/.ssh
  runPolicy:
    cleanPodPolicy: Running
    # The launcher restarts the run by itself, so this limit counts only lost launcher pods and bad
    # input. The operator cannot tell those two apart.
    backoffLimit: 4
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      restartPolicy: Never # A failed pod is kept, with its log.
      template:
        spec:
          terminationGracePeriodSeconds: 300
          containers:
            - name: launcher
              image: hvdarts
              command: [bash, /opt/hvdarts/scripts/mpijob_launcher.sh, /etc/mpi/hostfile]
              args:
                - horovodrun
                - -np
                - "16"
                - --hostfile
                - /etc/mpi/hostfile
                - /opt/venv/bin/python
                - "--" # horovodrun reads no flags after this.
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
              resources:
                requests: { cpu: 2, memory: 4Gi }
                limits: { cpu: 2, memory: 4Gi }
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
                    # Before a worker is evicted, ask the run to save, and wait until it has.
                    command:
                      - sh
                      - -c
                      - >-
                        cd /runs/hvdarts && touch STOP &&
                        while grep -q '"running"' status.json; do sleep 1; done
              resources:
                # With requests equal to limits, a node that runs short evicts this pod last.
                # The memory includes /dev/shm.
                requests: { nvidia.com/gpu: 8, cpu: 88, memory: 384Gi }
                limits: { nvidia.com/gpu: 8, cpu: 88, memory: 384Gi }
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

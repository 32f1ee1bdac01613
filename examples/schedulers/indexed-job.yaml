# Four ranks, one per pod. This manifest has NOT been run on a Kubernetes cluster: the tests only give
# the same variables, and a name that resolves late, to processes in network namespaces.
#
#   kubectl create secret generic train --from-literal=secret="$(openssl rand -hex 16)"
#   kubectl apply -f indexed-job.yaml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None # headless, so that pod 0 is train-0.train
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 0 # a pod that starts again cannot rejoin
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: rank
          image: registry.example.com/train:latest
          env:
            - name: RANKWISE_SIZE
              value: "4"
            - name: RANKWISE_ADDR
              value: train-0.train:29500
            - name: RANKWISE_SECRET
              valueFrom:
                secretKeyRef:
                  name: train
                  key: secret

# kubectl scale deployment reknit-host --replicas N
apiVersion: apps/v1
kind: Deployment
metadata:
  name: reknit-host
spec:
  replicas: 3
  minReadySeconds: 10 # for a new host to fetch the state before the next old one drains
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # there may be no GPU to spare
  selector:
    matchLabels: {app.kubernetes.io/component: host}
  template:
    metadata:
      labels: {app.kubernetes.io/component: host}
    spec:
      containers:
        - name: reknit
          image: reknit
          # A trainer of your own goes after `--`.
          args: [run, /etc/reknit/job.yaml, --dir=run, --only=host, "--join=reknit-membership:7400", --stay]
          livenessProbe: &probe
            exec: {command: [reknit, status, /var/lib/reknit/run, --check]}
            timeoutSeconds: 5
          readinessProbe: *probe
          resources:
            requests: {cpu: "1", memory: 512Mi}
      volumes:
        - name: run
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: reknit-host
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: host}

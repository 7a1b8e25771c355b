apiVersion: apps/v1
kind: Deployment
metadata:
  name: reknit-buffers
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: buffers}
  template:
    metadata:
      labels: {app.kubernetes.io/component: buffers}
    spec:
      containers:
        - name: reknit
          image: reknit
          args: [run, /etc/reknit/job.yaml, --dir=run, --only=buffers, "--join=reknit-membership:7400", --stay]
          livenessProbe:
            exec: {command: [reknit, status, /var/lib/reknit/run, --check]}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 64Mi}
      volumes:
        - name: run
          emptyDir: {}

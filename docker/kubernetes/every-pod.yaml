# Merged into the pods of membership, buffers and the hosts.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      terminationGracePeriodSeconds: 120 # for the step in progress and a checkpoint
      automountServiceAccountToken: false
      enableServiceLinks: false # their variables would begin with REKNIT_, as settings do
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: reknit
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            # With a subPath, edits would never arrive.
            - {name: job, mountPath: /etc/reknit, readOnly: true}
            - {name: secret, mountPath: /run/secrets/reknit, readOnly: true}
            - {name: run, mountPath: /var/lib/reknit}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: job
          configMap: {name: reknit-job}
        - name: secret
          secret: {secretName: reknit-secret, defaultMode: 288} # 0440
        - name: tmp
          emptyDir: {}

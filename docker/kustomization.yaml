# make secret && kubectl apply -k docker
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - kubernetes/membership.yaml
  - kubernetes/buffers.yaml
  - kubernetes/hosts.yaml

# Set newName to where you have pushed the image.
images:
  - {name: reknit, newName: reknit, newTag: fashion-mnist}

labels:
  - pairs: {app.kubernetes.io/name: reknit}
    includeSelectors: true

patches:
  - path: kubernetes/every-pod.yaml
    target: {kind: Deployment|StatefulSet}

configMapGenerator:
  - name: reknit-job
    files: [job/job.yaml]
    # Under the same name an edit reaches the running pods, and does not replace them.
    options: {disableNameSuffixHash: true}

secretGenerator:
  - name: reknit-secret
    files: [secret/secret]

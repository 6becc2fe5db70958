apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
# Every pod gets this image, so that a model finds the same packages wherever it lands.
images:
  - {name: manta, newTag: gpu}
patches:
  - path: gpu-group.yaml
    target: {kind: RayService}
replacements:
  # KubeRay submits the application when the head is up, before any pod with a GPU has joined.
  - sourceValue: "true"
    targets:
      - select: {kind: RayService}
        fieldPaths: [spec.serveConfigV2.applications.0.args.wait_for_gpus]
        options: {create: true}

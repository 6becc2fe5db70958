import torch
import triton_python_backend_utils as pb


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 1)

    def forward(self, x):
        return self.linear(x)


class TritonPythonModel:
    def initialize(self, args):
        self.device = "cuda" if args["model_instance_kind"] == "GPU" else "cpu"
        self.net = Net().to(self.device).eval()
        self.net.load_state_dict(torch.load(f"{pb.get_model_dir()}/weights.pt", self.device))

    @torch.inference_mode()
    def execute(self, requests):
        xs = [torch.from_numpy(pb.get_input_tensor_by_name(r, "x").as_numpy()) for r in requests]
        ys = self.net(torch.cat(xs).to(self.device)).cpu().split([len(x) for x in xs])
        return [pb.InferenceResponse([pb.Tensor("y", y.numpy())]) for y in ys]

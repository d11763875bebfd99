// RUN: rockfuse opt %s --pass split_statistics | FileCheck %s

// The sums down a GEMM's columns are first taken over each tile's 128 rows.

// CHECK: "rock.reduce"{{.*}}regroups = 0{{.*}}(tensor<1x63x64x128xf32>) -> tensor<1x63x64xf32>
// CHECK: "rock.reduce"{{.*}} -> tensor<64xf32>

module attributes {rock.options = {target = "gfx942", gemm_config = [128, 64, 32, 2, 2]}} {
  func.func @main() {
    %a = "rock.input"() {name = "a", interface = {shape = [1, 8000, 32], layout = {order = [0, 1, 2], block = 1}}}
        : () -> tensor<1x8000x32xf32>
    %b = "rock.constant"() {name = "b", packing = []} : () -> tensor<1x64x32xf32>
    %c = "rock.gemm"(%a, %b) {precision = "f32"}
        : (tensor<1x8000x32xf32>, tensor<1x64x32xf32>) -> tensor<1x8000x64xf32>
    %columns = "rock.transform"(%c) {chain = [{kind = "permute", order = [2, 0, 1]}]}
        : (tensor<1x8000x64xf32>) -> tensor<64x1x8000xf32>
    %sums = "rock.reduce"(%columns) {kind = "sum", axes = 2} : (tensor<64x1x8000xf32>) -> tensor<64xf32>
    "rock.output"(%sums) {name = "sums", interface = {shape = [64], layout = {order = [0], block = 1}}}
        : (tensor<64xf32>) -> ()
    return
  }
}

// RUN: rockfuse opt %s --pass split_statistics --pass outline_kernels --pass fuse_statistics | FileCheck %s

// The GEMM's kernel also writes each tile's sums, and one more kernel adds those up.

// CHECK-LABEL: func.func @main
// CHECK-COUNT-2: call
// CHECK-NOT: call
// CHECK: "rock.gemm"
// CHECK-NOT: func.func
// CHECK: "rock.reduce"{{.*}}regroups = 0
// CHECK: "rock.store"{{.*}}tensor<1x63x64xf32>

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

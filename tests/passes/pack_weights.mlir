// RUN: rockfuse opt %s --pass pack_weights | FileCheck %s

// Weights that a GEMM would read with a stride along K are transposed at compile time.
// An input is not known until the call, so it stays a view.

// CHECK: %[[A:.+]] = "rock.transform"(%arg0)
// CHECK: %[[B:.+]] = "rock.constant"() {name = "w", packing = [{kind = "permute", order = [0, 2, 1]}]}
// CHECK: "rock.gemm"(%[[A]], %[[B]])

#transpose = [{kind = "permute", order = [0, 2, 1]}]
module attributes {rock.options = {target = "gfx942"}} {
  func.func @main(%x: tensor<1x64x16xf16>) -> tensor<1x16x32xf16> {
    %w = "rock.constant"() {name = "w", packing = []} : () -> tensor<1x64x32xf16>
    %a = "rock.transform"(%x) {chain = #transpose} : (tensor<1x64x16xf16>) -> tensor<1x16x64xf16>
    %b = "rock.transform"(%w) {chain = #transpose} : (tensor<1x64x32xf16>) -> tensor<1x32x64xf16>
    %c = "rock.gemm"(%a, %b) {precision = "f16"}
        : (tensor<1x16x64xf16>, tensor<1x32x64xf16>) -> tensor<1x16x32xf16>
    return %c : tensor<1x16x32xf16>
  }
}

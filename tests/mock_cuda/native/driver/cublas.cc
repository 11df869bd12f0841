// Stands in for cuBLAS and cuBLASLt. Their headers are not installed, so the constants here repeat their values.
#include <map>

#include "driver/gemm.h"
#include "driver/streams.h"

enum Status { SUCCESS = 0, EXECUTION_FAILED = 13 };

struct Handle {
  CUstream stream = nullptr;
  int math_mode = 0;
};

namespace {

enum ComputeType { COMPUTE_16F = 64, COMPUTE_32F = 68, COMPUTE_32F_FAST_TF32 = 77 };
enum MathMode { TF32_TENSOR_OP_MATH = 3, MATH_MODE_MASK = 15 };
enum Epilogue { EPILOGUE_DEFAULT = 1, EPILOGUE_RELU = 2, EPILOGUE_BIAS = 4, EPILOGUE_GELU = 32 };
enum MatmulAttribute { COMPUTE_TYPE = 0, SCALE_TYPE = 1, TRANSPOSE_A = 3, TRANSPOSE_B = 4, EPILOGUE = 7, BIAS = 8 };
enum LayoutAttribute { TYPE = 0, ORDER = 1, ROWS = 2, COLUMNS = 3, LEADING = 4, BATCHES = 5, BATCH_STRIDE = 6 };

constexpr int ORDER_ROW = 1;
constexpr int MAJOR = 13;
constexpr int MINOR = 2;
constexpr int VERSION = MAJOR * 10000 + MINOR * 100;
constexpr int HEURISTIC_RESULT_BYTES = 96;

// Each of cuBLASLt's descriptors is a set of numbered attributes. One that was never set is 0.
using Descriptor = std::map<int, i64>;

Status set_attribute(Descriptor* descriptor, int attribute, const void* value, size_t bytes) {
  i64 number = 0;
  memcpy(&number, value, std::min(bytes, sizeof number));
  (*descriptor)[attribute] = number;
  return SUCCESS;
}

Status get_attribute(Descriptor* descriptor, int attribute, void* value, size_t bytes) {
  i64 number = (*descriptor)[attribute];
  memcpy(value, &number, std::min(bytes, sizeof number));
  return SUCCESS;
}

template <class T>
Status destroy(T* object) {
  delete object;
  return SUCCESS;
}

template <class T>
Status assign(T* result, T value) {
  *result = value;
  return SUCCESS;
}

Matrix column_major(u64 address, cudaDataType type, i64 leading, i64 batch_stride, bool transpose) {
  Matrix matrix{{address, type}, 1, leading, batch_stride};
  return transpose ? matrix.transposed() : matrix;
}

Matrix laid_out(u64 address, Descriptor& layout, bool transpose) {
  bool row_major = layout[ORDER] == ORDER_ROW;
  auto type = static_cast<cudaDataType>(layout[TYPE]);
  return column_major(address, type, layout[LEADING], layout[BATCH_STRIDE], row_major != transpose);
}

float scalar(const void* host_pointer, cudaDataType type) { return RealArray{address_of(host_pointer), type}.load(0); }

Status launch(CUstream stream, const Gemm& gemm) {
  return enqueue(stream, CU_GRAPH_NODE_TYPE_KERNEL, gemm_work(gemm)) ? EXECUTION_FAILED : SUCCESS;
}

}  // namespace

extern "C" {

Status cublasCreate_v2(Handle** handle) { return assign(handle, new Handle); }
Status cublasDestroy_v2(Handle* handle) { return destroy(handle); }
Status cublasGetVersion_v2(Handle*, int* version) { return assign(version, VERSION); }
Status cublasSetStream_v2(Handle* handle, CUstream stream) { return assign(&handle->stream, stream); }
Status cublasGetStream_v2(Handle* handle, CUstream* stream) { return assign(stream, handle->stream); }
Status cublasSetMathMode(Handle* handle, int mode) { return assign(&handle->math_mode, mode); }
Status cublasGetMathMode(Handle* handle, int* mode) { return assign(mode, handle->math_mode); }
Status cublasSetPointerMode_v2(Handle*, int) { return SUCCESS; }
Status cublasGetPointerMode_v2(Handle*, int* mode) { return assign(mode, 0); }  // scalars are on the host
Status cublasSetWorkspace_v2(Handle*, void*, size_t) { return SUCCESS; }
const char* cublasGetStatusString(Status) { return "see the mock's message on stderr"; }

Status cublasGetProperty(libraryPropertyType property, int* value) {
  const int version[] = {MAJOR, MINOR, 0};
  return assign(value, version[property]);
}

Status cublasGemmStridedBatchedEx(Handle* handle, int transpose_a, int transpose_b, int m, int n, int k,
                                  const void* alpha, u64 a, cudaDataType a_type, int a_leading, i64 a_stride, u64 b,
                                  cudaDataType b_type, int b_leading, i64 b_stride, const void* beta, u64 c,
                                  cudaDataType c_type, int c_leading, i64 c_stride, int batches, int compute_type,
                                  int) {
  cudaDataType scale_type = compute_type == COMPUTE_16F ? CUDA_R_16F : CUDA_R_32F;
  bool tf32_mode = (handle->math_mode & MATH_MODE_MASK) == TF32_TENSOR_OP_MATH;
  Matrix output = column_major(c, c_type, c_leading, c_stride, false);
  Gemm gemm{
      .a = column_major(a, a_type, a_leading, a_stride, transpose_a),
      .b = column_major(b, b_type, b_leading, b_stride, transpose_b),
      .c = output,
      .d = output,
      .m = m,
      .n = n,
      .k = k,
      .batches = batches,
      .alpha = scalar(alpha, scale_type),
      .beta = scalar(beta, scale_type),
      .allow_tf32 = tf32_mode || compute_type == COMPUTE_32F_FAST_TF32,
  };
  return launch(handle->stream, gemm);
}

Status cublasGemmEx(Handle* handle, int transpose_a, int transpose_b, int m, int n, int k, const void* alpha, u64 a,
                    cudaDataType a_type, int a_leading, u64 b, cudaDataType b_type, int b_leading, const void* beta,
                    u64 c, cudaDataType c_type, int c_leading, int compute_type, int algorithm) {
  return cublasGemmStridedBatchedEx(handle, transpose_a, transpose_b, m, n, k, alpha, a, a_type, a_leading, 0, b,
                                    b_type, b_leading, 0, beta, c, c_type, c_leading, 0, 1, compute_type, algorithm);
}

Status cublasSgemmEx(Handle* handle, int transpose_a, int transpose_b, int m, int n, int k, const void* alpha, u64 a,
                     cudaDataType a_type, int a_leading, u64 b, cudaDataType b_type, int b_leading, const void* beta,
                     u64 c, cudaDataType c_type, int c_leading) {
  return cublasGemmEx(handle, transpose_a, transpose_b, m, n, k, alpha, a, a_type, a_leading, b, b_type, b_leading,
                      beta, c, c_type, c_leading, COMPUTE_32F, 0);
}

Status cublasSgemm_v2(Handle* handle, int transpose_a, int transpose_b, int m, int n, int k, const void* alpha, u64 a,
                      int a_leading, u64 b, int b_leading, const void* beta, u64 c, int c_leading) {
  return cublasSgemmEx(handle, transpose_a, transpose_b, m, n, k, alpha, a, CUDA_R_32F, a_leading, b, CUDA_R_32F,
                       b_leading, beta, c, CUDA_R_32F, c_leading);
}

Status cublasLtCreate(Handle** handle) { return assign(handle, new Handle); }
Status cublasLtDestroy(Handle* handle) { return destroy(handle); }
size_t cublasLtGetVersion() { return VERSION; }

Status cublasLtMatmulDescCreate(Descriptor** matmul, int compute_type, int scale_type) {
  *matmul = new Descriptor{{COMPUTE_TYPE, compute_type}, {SCALE_TYPE, scale_type}, {EPILOGUE, EPILOGUE_DEFAULT}};
  return SUCCESS;
}

Status cublasLtMatrixLayoutCreate(Descriptor** layout, int type, i64 rows, i64 columns, i64 leading) {
  *layout = new Descriptor{{TYPE, type}, {ROWS, rows}, {COLUMNS, columns}, {LEADING, leading}, {BATCHES, 1}};
  return SUCCESS;
}

Status cublasLtMatmulPreferenceCreate(Descriptor** preference) { return assign(preference, new Descriptor); }

Status cublasLtMatmulDescDestroy(Descriptor* matmul) { return destroy(matmul); }

Status cublasLtMatmulDescSetAttribute(Descriptor* matmul, int attribute, const void* value, size_t bytes) {
  return set_attribute(matmul, attribute, value, bytes);
}

Status cublasLtMatmulDescGetAttribute(Descriptor* matmul, int attribute, void* value, size_t bytes, size_t*) {
  return get_attribute(matmul, attribute, value, bytes);
}

Status cublasLtMatrixLayoutDestroy(Descriptor* layout) { return destroy(layout); }

Status cublasLtMatrixLayoutSetAttribute(Descriptor* layout, int attribute, const void* value, size_t bytes) {
  return set_attribute(layout, attribute, value, bytes);
}

Status cublasLtMatrixLayoutGetAttribute(Descriptor* layout, int attribute, void* value, size_t bytes, size_t*) {
  return get_attribute(layout, attribute, value, bytes);
}

Status cublasLtMatmulPreferenceDestroy(Descriptor* preference) { return destroy(preference); }

Status cublasLtMatmulPreferenceSetAttribute(Descriptor* preference, int attribute, const void* value, size_t bytes) {
  return set_attribute(preference, attribute, value, bytes);
}

Status cublasLtMatmulPreferenceGetAttribute(Descriptor* preference, int attribute, void* value, size_t bytes, size_t*) {
  return get_attribute(preference, attribute, value, bytes);
}

// There is one algorithm, which needs no workspace.
Status cublasLtMatmulAlgoGetHeuristic(Handle*, Descriptor*, Descriptor*, Descriptor*, Descriptor*, Descriptor*,
                                      Descriptor*, int, void* results, int* result_count) {
  memset(results, 0, HEURISTIC_RESULT_BYTES);
  return assign(result_count, 1);
}

Status cublasLtMatmul(Handle*, Descriptor& matmul, const void* alpha, u64 a, Descriptor& a_layout, u64 b,
                      Descriptor& b_layout, const void* beta, u64 c, Descriptor& c_layout, u64 d, Descriptor& d_layout,
                      const void*, void*, size_t, CUstream stream) {
  auto scale_type = static_cast<cudaDataType>(matmul[SCALE_TYPE]);
  i64 epilogue = matmul[EPILOGUE];
  Gemm gemm{
      .a = laid_out(a, a_layout, matmul[TRANSPOSE_A]),
      .b = laid_out(b, b_layout, matmul[TRANSPOSE_B]),
      .c = laid_out(c, c_layout, false),
      .d = laid_out(d, d_layout, false),
      .m = d_layout[ROWS],
      .n = d_layout[COLUMNS],
      .k = a_layout[matmul[TRANSPOSE_A] ? ROWS : COLUMNS],
      .batches = d_layout[BATCHES],
      .alpha = scalar(alpha, scale_type),
      .beta = scalar(beta, scale_type),
      .allow_tf32 = matmul[COMPUTE_TYPE] == COMPUTE_32F_FAST_TF32,
      .bias = static_cast<u64>(epilogue & EPILOGUE_BIAS ? matmul[BIAS] : 0),
      .relu = (epilogue & EPILOGUE_RELU) != 0,
      .gelu = (epilogue & EPILOGUE_GELU) != 0,
  };
  return launch(stream, gemm);
}

}  // extern "C"

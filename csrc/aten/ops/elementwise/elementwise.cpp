// The elementwise table: which ATen ops are which formula. Adding one is a row here, a row in
// graph/math/formulas.h and a row in tests/helpers/op_cases.py. Its in-place and out= forms follow.
#include <ATen/MemoryOverlap.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/_local_scalar_dense_native.h>

#include <set>

#include "aten/ops/elementwise/compositions.h"
#include "aten/ops/indexing/indexing.h"

namespace singa::aten {
namespace {

using F = Formula;
namespace C = compositions;

enum Trait : unsigned {
  // The dtypes that it takes, after promotion.
  kFloats = 1,
  kInts = 2,
  kBools = 4,
  kNumbers = kFloats | kInts,
  kAll = kNumbers | kBools,
  kToFloat = 8 | kFloats,  // integers become the default float
  kToBool = 16,            // the result's dtype
  kOneDtype = 32,          // no promotion between its tensors
  kWideScalar = 64,        // a number is not rounded to a 16-bit tensor's dtype first
  kMayOverlap = 128,       // eager writes to an expanded output, where other ops raise
  kLikeInput = 256,        // the result has its input's strides, also along dimensions of size one
  kWrapsNumber = 512,      // eager makes the number a tensor, as its comparisons do, and calls the op's Tensor overload
  kDivides = 1024,         // an integer divisor of zero raises
  kContiguous = 2048,      // the result is, whatever its input's strides
};

// The formula's arguments, each a role and the position of the op's argument:
// o, an operand, which takes part in promotion; p, a parameter, which does not; m, a boolean mask.
struct Recipe {
  Formula formula;
  std::string_view arguments;
  unsigned traits;
  Term (*compose)(const C::Arguments&) = nullptr;  // in place of the formula
};

constexpr Recipe composed(Term (*compose)(const C::Arguments&), std::string_view arguments, unsigned traits) {
  return {{}, arguments, traits, compose};
}

// Picks another recipe from the call's options; false leaves the call to the fallback.
using Refine = bool (*)(const Call& call, Recipe& recipe);

struct Row {
  const char* overload;
  Recipe recipe;
  Refine refine = nullptr;
};

template <Formula unscaled>
bool by_alpha(const Call& call, Recipe& recipe) {
  const Tensor& self = call[0].toTensor();
  const c10::IValue& other = call[1];
  const c10::IValue& alpha = call[2];
  const bool other_is_bool = other.isTensor() ? other.toTensor().scalar_type() == at::kBool : other.isBool();
  if (alpha.isBool() || (unscaled == F::Sub && (self.scalar_type() == at::kBool || other_is_bool))) return false;
  if (alpha.isInt() && alpha.toInt() == 1) {
    recipe = {unscaled, recipe.formula == F::ReverseSubScaled ? "o1o0" : "o0o1", recipe.traits | kAll};
  }
  return true;
}

bool by_bounds(const Call& call, Recipe& recipe) {
  const bool has_min = !call[1].isNone();
  const bool has_max = !call[2].isNone();
  if (!has_min) recipe = {F::Min, "o0o2", recipe.traits};
  if (!has_max) recipe = {F::Max, "o0o1", recipe.traits};
  return has_min || has_max;
}

bool by_exponent(const Call& call, Recipe& recipe) {
  const c10::IValue& given_exponent = call[1];
  if (given_exponent.isBool() || given_exponent.isComplexDouble()) return false;
  const double exponent = given_exponent.toScalar().toDouble();
  const unsigned traits = given_exponent.isInt() ? kNumbers : kFloats;
  if (!call.tensor(0).is_floating_point() && !given_exponent.isInt()) return true;
  if (!call.tensor(0).is_floating_point() && exponent < 0) return false;
  if (exponent == 0) recipe = {F::Same, "o0o0", traits};
  if (exponent == -2) recipe = {F::InverseSquare, "o0", kFloats};
  if (exponent == 1) recipe = {F::Max, "o0o0", traits};
  if (exponent == 2) recipe = {F::Mul, "o0o0", traits};
  if (exponent == 3) recipe = {F::Cube, "o0", traits};
  if (exponent == -1) recipe = {F::Reciprocal, "o0", kFloats};
  if (exponent == 0.5) recipe = {F::Sqrt, "o0", kFloats};
  if (exponent == -0.5) recipe = {F::Rsqrt, "o0", kFloats};
  return true;
}

bool by_rounding_mode(const Call& call, Recipe& recipe) {
  if (call[2].isNone()) return true;
  const std::string_view mode = call[2].toStringView();
  recipe = {mode == "floor" ? F::FloorDivide : F::TruncDivide, "o0o1", kNumbers | kDivides | kWideScalar};
  return mode == "floor" || mode == "trunc";
}

bool identity_for_integers(const Call& call, Recipe& recipe) {
  if (!call.tensor(0).is_floating_point()) recipe = composed(C::identity, "o0", kInts);
  return true;
}

template <size_t position, Formula with_tanh>
bool by_approximation(const Call& call, Recipe& recipe) {
  const std::string_view approximate = call[position].toStringView();
  if (approximate == "tanh") recipe.formula = with_tanh;
  return approximate == "tanh" || approximate == "none";
}

template <Formula logical>
bool logical_for_bools(const Call& call, Recipe& recipe) {
  const auto is_bool = [&](size_t i) { return call.tensor(i).scalar_type() == at::kBool; };
  if (is_bool(0) && (logical == F::Not || is_bool(1))) recipe = {logical, recipe.arguments, kBools};
  return true;
}

bool slope_is_usable(const Call& call, Recipe&) {
  const c10::Scalar negative_slope = call.scalar(2);
  const bool self_is_result = call.flag(3);
  return !self_is_result || negative_slope.toDouble() >= 0;
}

bool lambd_is_usable(const Call& call, Recipe&) {
  const double lambd = call.scalar(1).toDouble();
  return lambd >= 0 && std::isfinite(lambd);
}

bool value_is_one_number(const Call& call, Recipe&) {
  const c10::IValue& value = call[2];
  return !value.isTensor() || value.toTensor().dim() == 0;
}

// clang-format off
const Row kTable[] = {
    {"add.Tensor",           {F::AddScaled,           "o0o1p2",   kNumbers}, by_alpha<F::Add>},
    {"sub.Tensor",           {F::SubScaled,           "o0o1p2",   kNumbers}, by_alpha<F::Sub>},
    {"rsub.Tensor",          {F::ReverseSubScaled,    "o0o1p2",   kNumbers}, by_alpha<F::Sub>},
    {"mul.Tensor",           {F::Mul,                 "o0o1",     kAll | kWideScalar}},
    {"div.Tensor",           {F::Div,                 "o0o1",     kToFloat | kWideScalar}},
    {"add.Scalar",           {F::AddScaled,           "o0o1p2",   kNumbers | kWrapsNumber}, by_alpha<F::Add>},
    {"sub.Scalar",           {F::SubScaled,           "o0o1p2",   kNumbers | kWrapsNumber}, by_alpha<F::Sub>},
    {"rsub.Scalar",          {F::ReverseSubScaled,    "o0o1p2",   kNumbers | kWrapsNumber}, by_alpha<F::Sub>},
    {"mul.Scalar",           {F::Mul,                 "o0o1",     kAll | kWideScalar | kWrapsNumber}},
    {"div.Scalar",           {F::Div,                 "o0o1",     kToFloat | kWideScalar | kWrapsNumber}},
    {"div.Tensor_mode",      {F::Div,                 "o0o1",     kToFloat | kWideScalar}, by_rounding_mode},
    {"addcmul",              {F::AddMul,              "o0o1o2p3", kNumbers | kOneDtype}},
    {"addcdiv",              {F::AddDiv,              "o0o1o2p3", kFloats | kOneDtype}},
    {"lerp.Scalar",          {F::Lerp,                "o0o1p2",   kFloats | kOneDtype | kWideScalar}},
    {"lerp.Tensor",          {F::Lerp,                "o0o1o2",   kFloats | kOneDtype}},
    {"pow.Tensor_Scalar",    {F::Pow,                 "o0o1",     kNumbers}, by_exponent},
    {"maximum",              {F::Max,                 "o0o1",     kAll}},
    {"minimum",              {F::Min,                 "o0o1",     kAll}},
    {"clamp",                {F::Clamp,               "o0o1o2",   kNumbers}, by_bounds},
    {"clamp.Tensor",         {F::Clamp,               "o0o1o2",   kNumbers}, by_bounds},
    {"clamp_min",            {F::Max,                 "o0o1",     kNumbers}},
    {"clamp_max",            {F::Min,                 "o0o1",     kNumbers}},
    {"clamp_min.Tensor",     {F::Max,                 "o0o1",     kNumbers}},
    {"clamp_max.Tensor",     {F::Min,                 "o0o1",     kNumbers}},
    {"where.self",           {F::Where,               "m0o1o2",   kAll}},
    {"masked_fill.Scalar",   {F::Fill,                "o0m1p2",   kAll | kMayOverlap}},
    {"masked_fill.Tensor",   {F::Fill,                "o0m1o2",   kAll | kOneDtype | kMayOverlap}, value_is_one_number},
    {"eq.Tensor",            {F::Eq,                  "o0o1",     kAll | kToBool}},
    {"eq.Scalar",            {F::Eq,                  "o0o1",     kAll | kToBool}},
    {"ne.Tensor",            {F::Ne,                  "o0o1",     kAll | kToBool}},
    {"ne.Scalar",            {F::Ne,                  "o0o1",     kAll | kToBool}},
    {"lt.Tensor",            {F::Lt,                  "o0o1",     kAll | kToBool}},
    {"lt.Scalar",            {F::Lt,                  "o0o1",     kAll | kToBool}},
    {"le.Tensor",            {F::Le,                  "o0o1",     kAll | kToBool}},
    {"le.Scalar",            {F::Le,                  "o0o1",     kAll | kToBool}},
    {"gt.Tensor",            {F::Gt,                  "o0o1",     kAll | kToBool}},
    {"gt.Scalar",            {F::Gt,                  "o0o1",     kAll | kToBool}},
    {"ge.Tensor",            {F::Ge,                  "o0o1",     kAll | kToBool}},
    {"ge.Scalar",            {F::Ge,                  "o0o1",     kAll | kToBool}},
    {"isnan",                {F::Ne,                  "o0o0",     kAll | kToBool}},
    {"logical_and",          {F::And,                 "o0o1",     kAll | kToBool}},
    {"logical_or",           {F::Or,                  "o0o1",     kAll | kToBool}},
    {"logical_xor",          {F::Xor,                 "o0o1",     kAll | kToBool}},
    {"logical_not",          {F::Not,                 "o0",       kAll | kToBool}},
    {"bitwise_and.Tensor",   {F::BitAnd,              "o0o1",     kInts}, logical_for_bools<F::And>},
    {"bitwise_or.Tensor",    {F::BitOr,               "o0o1",     kInts}, logical_for_bools<F::Or>},
    {"bitwise_xor.Tensor",   {F::BitXor,              "o0o1",     kInts}, logical_for_bools<F::Xor>},
    {"bitwise_not",          {F::BitNot,              "o0",       kInts}, logical_for_bools<F::Not>},
    {"neg",                  {F::Neg,                 "o0",       kNumbers}},
    {"abs",                  {F::Abs,                 "o0",       kAll}},
    {"sign",                 {F::Sign,                "o0",       kNumbers}},
    {"sgn",                  {F::Sign,                "o0",       kNumbers}},
    {"floor",                {F::Floor,               "o0",       kFloats}, identity_for_integers},
    {"ceil",                 {F::Ceil,                "o0",       kFloats}, identity_for_integers},
    {"round",                {F::Round,               "o0",       kFloats}, identity_for_integers},
    {"trunc",                {F::Trunc,               "o0",       kFloats}, identity_for_integers},
    {"reciprocal",           {F::Reciprocal,          "o0",       kToFloat}},
    {"sqrt",                 {F::Sqrt,                "o0",       kToFloat}},
    {"rsqrt",                {F::Rsqrt,               "o0",       kToFloat}},
    {"exp",                  {F::Exp,                 "o0",       kToFloat}},
    {"expm1",                {F::Expm1,               "o0",       kToFloat}},
    {"log",                  {F::Log,                 "o0",       kToFloat}},
    {"log1p",                {F::Log1p,               "o0",       kToFloat}},
    {"sin",                  {F::Sin,                 "o0",       kToFloat}},
    {"cos",                  {F::Cos,                 "o0",       kToFloat}},
    {"erf",                  {F::Erf,                 "o0",       kToFloat}},
    {"tanh",                 {F::Tanh,                "o0",       kToFloat}},
    {"tanh_backward",        {F::TanhBackward,        "o0o1",     kFloats}},
    {"sigmoid",              {F::Sigmoid,             "o0",       kToFloat}},
    {"sigmoid_backward",     {F::SigmoidBackward,     "o0o1",     kFloats}},
    {"relu",                 {F::Relu,                "o0",       kNumbers}},
    {"threshold",            {F::Threshold,           "o0p1p2",   kNumbers | kWideScalar | kMayOverlap}},
    {"threshold_backward",   {F::ThresholdBackward,   "o0o1p2",   kNumbers | kWideScalar}},
    {"hardtanh",             {F::Clamp,               "o0p1p2",   kFloats | kLikeInput}},
    {"hardtanh_backward",    {F::HardtanhBackward,    "o0o1p2p3", kFloats | kOneDtype | kWideScalar}},
    {"leaky_relu",           {F::LeakyRelu,           "o0p1",     kFloats | kWideScalar}},
    {"leaky_relu_backward",  {F::LeakyReluBackward,   "o0o1p2",   kFloats | kWideScalar}, slope_is_usable},
    {"hardsigmoid",          {F::Hardsigmoid,         "o0",       kFloats}},
    {"hardsigmoid_backward", {F::HardsigmoidBackward, "o0o1",     kFloats}},
    {"hardswish",            {F::Hardswish,           "o0",       kFloats}},
    {"hardswish_backward",   {F::HardswishBackward,   "o0o1",     kFloats}},
    {"silu",                 {F::Silu,                "o0",       kFloats}},
    {"silu_backward",        {F::SiluBackward,        "o0o1",     kFloats}},
    {"hardshrink",           {F::Hardshrink,          "o0p1",     kFloats}},
    {"hardshrink_backward",  {F::ShrinkBackward,      "o0o1p2",   kFloats}},
    {"softshrink",           {F::Softshrink,          "o0p1",     kFloats | kWideScalar}, lambd_is_usable},
    {"softshrink_backward",  {F::ShrinkBackward,      "o0o1p2",   kFloats}},
    {"_prelu_kernel",        {F::LeakyRelu,           "o0o1",     kFloats | kOneDtype}},
    {"elu",                  {F::Elu,                 "o0p1p2p3", kFloats | kWideScalar}},
    {"softplus",             {F::Softplus,            "o0p1p2",   kFloats | kWideScalar}},
    {"softplus_backward",    {F::SoftplusBackward,    "o0o1p2p3", kFloats | kWideScalar}},
    {"mish",                 {F::Mish,                "o0",       kFloats}},
    {"mish_backward",        {F::MishBackward,        "o0o1",     kFloats | kOneDtype}},
    {"log_sigmoid_backward", {F::LogSigmoidBackward,  "o0o1",     kFloats | kOneDtype}},
    {"xlogy.Tensor",         {F::Xlogy,               "o0o1",     kToFloat}},
    {"gelu",                 {F::Gelu,                "o0",       kFloats}, by_approximation<1, F::GeluTanh>},
    {"gelu_backward",        {F::GeluBackward,        "o0o1",     kFloats}, by_approximation<2, F::GeluTanhBackward>},
    {"pow.Tensor_Tensor",    {F::Pow,                 "o0o1",     kNumbers}},
    {"pow.Scalar",           {F::Pow,                 "o0o1",     kNumbers | kContiguous}},
    {"floor_divide",         {F::FloorDivide,         "o0o1",     kNumbers | kDivides | kWideScalar}},
    {"remainder.Tensor",     {F::Remainder,           "o0o1",     kNumbers | kDivides}},
    {"remainder.Scalar_Tensor", {F::Remainder,           "o0o1",     kNumbers | kDivides | kWrapsNumber}},
    {"fmod.Tensor",          {F::Fmod,                "o0o1",     kNumbers | kDivides}},
    {"bitwise_left_shift.Tensor", {F::ShiftLeft,           "o0o1",     kInts}},
    {"bitwise_right_shift.Tensor", {F::ShiftRight,          "o0o1",     kInts}},
    {"__lshift__.Tensor",    {F::ShiftLeft,           "o0o1",     kInts}},
    {"__rshift__.Tensor",    {F::ShiftRight,          "o0o1",     kInts}},
    {"__lshift__.Scalar",    {F::ShiftLeft,           "o0o1",     kInts | kWrapsNumber}},
    {"__rshift__.Scalar",    {F::ShiftRight,          "o0o1",     kInts | kWrapsNumber}},
    {"copysign.Tensor",      {F::CopySign,            "o0o1",     kToFloat}},
    {"hypot",                {F::Hypot,               "o0o1",     kFloats}},
    {"atan2",                {F::Atan2,               "o0o1",     kToFloat}},
    {"logaddexp",            {F::LogAddExp,           "o0o1",     kFloats}},
    {"exp2",                 {F::Exp2,                "o0",       kToFloat}},
    {"log2",                 {F::Log2,                "o0",       kToFloat}},
    {"log10",                {F::Log10,               "o0",       kToFloat}},
    {"tan",                  {F::Tan,                 "o0",       kToFloat}},
    {"asin",                 {F::Asin,                "o0",       kToFloat}},
    {"acos",                 {F::Acos,                "o0",       kToFloat}},
    {"atan",                 {F::Atan,                "o0",       kToFloat}},
    {"sinh",                 {F::Sinh,                "o0",       kToFloat}},
    {"cosh",                 {F::Cosh,                "o0",       kToFloat}},
    {"asinh",                {F::Asinh,               "o0",       kToFloat}},
    {"acosh",                {F::Acosh,               "o0",       kToFloat}},
    {"atanh",                {F::Atanh,               "o0",       kToFloat}},
    {"isposinf",             composed(C::isposinf, "o0", kFloats | kToBool)},
    {"isneginf",             composed(C::isneginf, "o0", kFloats | kToBool)},
    {"signbit",              composed(C::signbit, "o0", kAll | kToBool)},
    {"frac",                 composed(C::frac, "o0", kFloats)},
    {"angle",                composed(C::angle, "o0", kToFloat)},
    {"sinc",                 composed(C::sinc, "o0", kToFloat)},
    {"fmax",                 composed(C::fmax, "o0o1", kAll)},
    {"fmin",                 composed(C::fmin, "o0o1", kAll)},
    {"heaviside",            composed(C::heaviside, "o0o1", kAll | kOneDtype)},
    {"logaddexp2",           composed(C::logaddexp2, "o0o1", kFloats)},
    {"special_xlog1py",      composed(C::xlog1py, "o0o1", kToFloat)},
    {"special_entr",         composed(C::entr, "o0", kToFloat)},
    {"nan_to_num",           composed(C::nan_to_num, "o0", kFloats | kLikeInput)},
    {"round.decimals",       composed(C::round_to_decimals, "o0", kFloats)},
    {"logit",                composed(C::logit, "o0", kToFloat)},
    {"logit_backward",       composed(C::logit_backward, "o0o1", kFloats)},
};
// clang-format on

// One argument of the formula.
struct Input {
  const Tensor* tensor;  // in the call's arguments, or null for a number
  c10::Scalar number;
};

using Inputs = c10::SmallVector<Input, kMaxArguments>;

// Collects the inputs, and returns the dtype that they are promoted to, if the op takes it. `iterated` gets the
// operands of eager's TensorIterator, which decide the output's strides.
std::optional<ScalarType> promote(const Call& call, const Recipe& recipe, Inputs& inputs, TensorRefs& iterated) {
  const c10::IValue& first = call[0];
  at::native::ResultTypeState state;
  for (size_t i = 0; i < recipe.arguments.size(); i += 2) {
    const char role = recipe.arguments[i];
    const c10::IValue& value = call[recipe.arguments[i + 1] - '0'];
    if (!value.isTensor()) {
      inputs.push_back({nullptr, value.toScalar()});
      if (role == 'o' && recipe.traits & (kToBool | kWrapsNumber)) iterated.push_back(kNoTensor);
      if (role == 'o') state = at::native::update_result_type_state(inputs.back().number, state);
      continue;
    }
    const Tensor& tensor = value.toTensor();
    if (!tensor.defined()) return {};
    if (role == 'm' && (tensor.scalar_type() != at::kBool || tensor.is_cpu())) return {};
    if (role == 'o') state = at::native::update_result_type_state(tensor, state);
    if (role == 'o' && recipe.traits & kOneDtype && tensor.dtype() != first.toTensor().dtype()) return {};
    if (tensor.is_cpu()) {
      inputs.push_back({nullptr, at::native::_local_scalar_dense_cpu(tensor)});
      iterated.push_back(kNoTensor);
    } else {
      inputs.push_back({&tensor, {}});
      iterated.push_back(tensor);
    }
  }
  ScalarType dtype = at::native::result_type(state);
  if ((recipe.traits & kToFloat) == kToFloat && c10::isIntegralType(dtype, true))
    dtype = c10::get_default_dtype_as_scalartype();
  const bool floating = c10::isFloatingType(dtype);
  if (!dtype_of(dtype) || !(recipe.traits & (floating ? kFloats : dtype == at::kBool ? kBools : kInts))) return {};
  for (const Input& input : inputs) {
    if (input.tensor) continue;
    if (!fits(input.number, dtype) || (!floating && input.number.isFloatingPoint())) return {};
  }
  return dtype;
}

enum class Form { Functional, InPlace, Out };

bool record_row(const Row& row, Form form, Call& call) {
  const Tensor& given = form == Form::Functional ? kNoTensor : call.tensor(form == Form::InPlace ? 0 : call.size() - 1);
  Recipe recipe = row.recipe;
  Inputs inputs;
  TensorRefs iterated;
  if (row.refine && !row.refine(call, recipe)) return false;
  const std::optional<ScalarType> dtype = promote(call, recipe, inputs, iterated);
  if (!dtype || std::ranges::none_of(inputs, &Input::tensor)) return false;
  const ScalarType result = recipe.traits & kToBool ? at::kBool : *dtype;
  const bool checks_divisor = recipe.traits & kDivides && !c10::isFloatingType(*dtype);
  if (checks_divisor && !inputs[1].tensor && inputs[1].number.toLong() == 0) return false;
  Tensor made;
  if (given.defined()) {
    if (given.is_cpu()) return false;
    if (given.scalar_type() != result && (form == Form::Out || !c10::canCast(result, given.scalar_type())))
      return false;
    if (recipe.traits & kMayOverlap && at::has_internal_overlap(given) == at::MemOverlap::Yes) return false;
    prepare_output(iterated, given);
  } else {
    made = recipe.traits & kContiguous  ? empty(inputs[1].tensor->sizes(), result)
           : recipe.traits & kLikeInput ? empty_like(*inputs[0].tensor, result)
                                        : empty_beside(iterated, result);
  }
  const Tensor& out = given.defined() ? given : made;

  Expression e(call.name, out.sizes(), *dtype, Expression::Tensors::Borrowed);
  c10::SmallVector<Factor, kMaxArguments> terms;
  for (const Input& input : inputs) {
    if (input.tensor) {
      terms.push_back(e.load(*input.tensor, *dtype));
    } else {
      const bool wide = recipe.traits & kWideScalar && !terms.empty();
      terms.push_back(wide ? e.constant(input.number) : e.constant(input.number, *dtype));
    }
  }
  Term value = recipe.compose ? recipe.compose({call, terms, *dtype}) : e.apply(recipe.formula, terms);
  Tensor zero;
  if (checks_divisor && inputs[1].tensor && out.numel() > 0) {
    zero = zero_unless(call.name, converted(call.name, *inputs[1].tensor, *dtype).eq(0).any(), "ZeroDivisionError");
    value = value + e.load(zero);
  }
  e.store(out, out.scalar_type() == result ? value : e.cast(value, result));
  e.record();
  return given.defined() ? call.returns(given) : call.returns(std::move(made));
}

// Registers the row's overload, and those in-place and out= overloads that take the same arguments.
void register_row(const Row& row) {
  const std::string_view full = row.overload;
  const std::string name(full.substr(0, full.find('.')));
  const std::string overload(full.substr(std::min(name.size() + 1, full.size())));
  const auto find = [](const std::string& op, const std::string& variant) {
    return c10::Dispatcher::singleton().findSchema({"aten::" + op, variant});
  };
  const std::vector<c10::Argument>& expected = find(name, overload).value().schema().arguments();
  const auto add = [&](const std::string& op, const std::string& variant, Form form) {
    const std::optional<c10::OperatorHandle> handle = find(op, variant);
    if (!handle) return;
    const std::vector<c10::Argument>& arguments = handle->schema().arguments();
    const auto same_type = [](const c10::Argument& a, const c10::Argument& b) { return *a.type() == *b.type(); };
    if (arguments.size() != expected.size() + (form == Form::Out) ||
        !std::equal(expected.begin(), expected.end(), arguments.begin(), same_type))
      return;
    register_native(
        variant.empty() ? op : op + "." + variant, [&row, form](Call& call) { return record_row(row, form, call); },
        Accepts::HostScalars);
  };
  // Only masked_fill_ is ours. PyTorch's masked_fill clones to a contiguous tensor, and then calls it.
  if (name != "masked_fill") add(name, overload, Form::Functional);
  // An in-place overload is not always named as the functional one is.
  const std::string in_place = name.starts_with("__") ? "__i" + name.substr(2) : name + "_";
  for (const std::string& variant : std::set<std::string>{overload, "Tensor", "Scalar"})
    add(in_place, variant, Form::InPlace);
  // PyTorch's out= forms of these copy the result of the functional one, and so resize and cast by other rules.
  if (name == "masked_fill" || name.starts_with("__") || row.recipe.traits & kWrapsNumber) return;
  for (const std::string& variant : std::set<std::string>{"out", "out_mode", overload + "_out", "grad_input"})
    add(name, variant, Form::Out);
}

[[maybe_unused]] const bool table_is_registered = [] {
  for (const Row& row : kTable) register_row(row);
  return true;
}();

}  // namespace
}  // namespace singa::aten

profile: large
data: download
model_type: large
epochs: 0
confirm: false
deadline: 1209600
